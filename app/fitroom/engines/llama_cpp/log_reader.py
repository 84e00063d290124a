"""Follows what llama-server is doing from its log.

Its /slots and /metrics routes would say much the same, but asking them keeps it awake, and older
builds answer only between batches.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from fitroom.core.errors import FitroomError
from fitroom.core.measurement import DeviceHeld, Timings
from fitroom.core.server import Activity
from fitroom.engines.llama_cpp.diagnosis import diagnose_survivor

_ALL_GPUS = "Meta"  # a tensor split logs its cards as one device, without each one's share
_GPU = re.compile(rf"(CUDA|Vulkan|ROCm|MTL|RPC|SYCL|OpenCL)\d+|{_ALL_GPUS}")
_COUNT = r"(\d{1,12})"
_FIGURE = r"(\d{1,12}\.\d{1,6})"


class LogReader:
    """Keeps the server's current state. One thread feeds it lines.

    Any other thread may read its attributes, since each is replaced whole and never mutated.
    """

    def __init__(self, workers: Mapping[str, str] | None = None) -> None:
        """`workers` maps each RPC address to its device id, as the log calls every one RPC0."""
        self._workers = workers or {}
        self.activity = Activity()
        self.held: tuple[DeviceHeld, ...] = ()
        self.listening = False
        self.failure: FitroomError | None = None
        # Where the weights went. A diagnosis needs these lines after the log has dropped them.
        self.weight_lines: tuple[str, ...] = ()
        self._slots: set[str] = set()
        self._buffers: dict[tuple[str, str, int], float] = {}  # by device, kind and context
        self._context = 0
        self._loading = True
        self._most_in_ram_mib = 0.0
        self._projector_on = ""
        self._projector_mib = 0.0  # This much has been logged without a device.
        self._is_timed = False  # The engine has logged the speed of the current answer.

    def read(self, lines: list[str]) -> None:
        text = "\n".join(lines)
        # Rules are first filtered by a plain substring, so that a flood of output costs little.
        rules = [rule for rule in _RULES if rule[0] in text]
        if not rules:
            return
        for line in lines:
            for word, pattern, apply in rules:
                found = pattern.search(line) if word in line else None
                if found:
                    apply(self, *found.groups())
                    break

    def _change(self, **changes: Any) -> None:
        self.activity = replace(self.activity, **changes)

    def _time(self, **changes: Any) -> None:
        self._change(latest=replace(self.activity.latest, **changes))

    def _load_starts(self) -> None:
        self.weight_lines = ()
        self._buffers = {}
        self._loading = True
        self._projector_on = ""
        self._projector_mib = 0.0

    def _context_starts(self) -> None:
        self._context += 1

    def _weights(self, line: str, device: str, mib: str) -> None:
        if self._loading:
            self.weight_lines = (*self.weight_lines, line)
        self._buffer(device, "model", mib)

    def _buffer(self, device: str, kind: str, mib: str) -> None:
        if not self._loading:
            return  # later lines repeat a compute buffer without saying whose it is
        gpu = _GPU.match(device)
        # When the system refuses to pin, the engine says nothing, and takes a plain CPU buffer.
        if kind == "model" and not gpu and float(mib) > self._most_in_ram_mib:
            self._most_in_ram_mib = float(mib)
            self._change(page_locked=device.endswith("_Host"))
        worker = self._workers.get(device.partition("[")[2].removesuffix("]"))
        key = (worker or (gpu[0] if gpu else ""), kind, self._context)
        earlier = 0.0 if kind == "compute" else self._buffers.get(key, 0.0)
        self._buffers[key] = earlier + float(mib)

    def _projector_starts(self, device: str) -> None:
        self._context += 1
        self._projector_on = device
        self._count_projector()

    def _projector_size(self, mib: str) -> None:
        self._projector_mib += float(mib)
        self._count_projector()

    def _count_projector(self) -> None:
        """Builds up to b11669 log the projector's device first, and later ones its size."""
        if self._projector_on and self._projector_mib:
            self._buffer(self._projector_on, "projector", str(self._projector_mib))
            self._projector_mib = 0.0

    def _load_ends(self) -> None:
        if not self._loading:
            return
        self._loading = False
        totals: dict[str, float] = {}
        for (device, _, _), mib in self._buffers.items():
            totals[device] = totals.get(device, 0.0) + mib
        held = tuple(DeviceHeld(gpu, round(mib)) for gpu, mib in totals.items() if gpu)
        self.held = () if _ALL_GPUS in totals else held
        self._change(on_gpu=bool(held) if totals else None)

    def _listens(self) -> None:
        self._load_ends()
        self.listening = True

    def _sleeps(self, direction: str) -> None:
        if direction == "entering":
            self.held = ()
        self._change(sleeping=direction == "entering", context_tokens=None)

    def _request_starts(self, slot: str) -> None:
        self._load_ends()
        self._slots.add(slot)
        self._is_timed = False
        self._change(requests=len(self._slots), shared=len(self._slots) > 1, latest=Timings())

    def _prompt(self, tokens: str) -> None:
        self._time(prompt_tokens=int(tokens))
        self._change(context_tokens=int(tokens))

    def _prompt_advances(self, tps: str | None) -> None:
        if tps:
            self._time(prefill_tps=float(tps))

    def _answer_advances(self, tokens: str, tps: str, recent_tps: str | None) -> None:
        self._time(tokens=int(tokens), decode_tps=float(recent_tps or tps))
        self._change(context_tokens=(self.activity.latest.prompt_tokens or 0) + int(tokens))

    def _prompt_timed(self, tokens: str, tps: str) -> None:
        whole = self.activity.latest.prompt_tokens
        cached = max(whole - int(tokens), 0) if whole else None
        self._time(prefill_tps=float(tps), cached_tokens=cached)

    def _answer_timed(self, tokens: str, tps: str) -> None:
        self._is_timed = True
        # The first token comes with the prompt, so one token alone has no speed.
        self._time(tokens=int(tokens), decode_tps=float(tps) if int(tokens) > 1 else None)
        self._change(answered=self.activity.answered + 1, tokens=self.activity.tokens + int(tokens))

    def _drafts(self, accepted: str, drafted: str) -> None:
        self._time(draft_tokens=int(drafted), draft_accepted=int(accepted))
        self._change(
            draft_tokens=self.activity.draft_tokens + int(drafted),
            draft_accepted=self.activity.draft_accepted + int(accepted),
        )

    def _request_ends(self, slot: str, tokens: str) -> None:
        self._slots.discard(slot)
        if self._is_timed and not self.activity.shared:
            self._change(last_answer=self.activity.latest)
        self._change(requests=len(self._slots), context_tokens=int(tokens))

    def _idles(self) -> None:
        self._load_ends()
        self._slots.clear()
        self._change(requests=0)

    def _error(self, line: str) -> None:
        if not self._loading:  # a load that cannot go on exits, and one that retries may succeed
            self.failure = self.failure or diagnose_survivor(line, self.weight_lines)


# Each rule is a substring, a pattern, and the method that is called with the pattern's groups.
_TABLE: tuple[tuple[str, str, Callable[..., None]], ...] = (
    (" E ", r"^([\d.]+ E .*)", LogReader._error),
    ("loading model '", r"load_model: loading model '", LogReader._load_starts),
    ("fitting params to free", r"fitting params to free memory took", LogReader._load_starts),
    ("constructing", r"constructing llama_context", LogReader._context_starts),
    ("model buffer", rf"^(.*: +(\S+) +model buffer size = +{_FIGURE} MiB)", LogReader._weights),
    ("buffer size", rf": +(\S+) +(\w[\w ]*) buffer size = +{_FIGURE} MiB", LogReader._buffer),
    ("MoE cache size", rf": +(\S+) (MoE cache) size = +{_FIGURE} MiB", LogReader._buffer),
    ("CLIP using", r"CLIP using (\S+) backend", LogReader._projector_starts),
    ("mtmd_backends", r"mtmd_backends: using (\S+) backend", LogReader._projector_starts),
    ("model size:", rf"load_hparams: model size: +{_FIGURE} MiB", LogReader._projector_size),
    ("listening on", r"listening on http", LogReader._listens),
    ("sleeping state", r"server is (entering|exiting) sleeping state", LogReader._sleeps),
    ("processing task", r"id +(\d{1,3}) \| task \d+ \| processing task", LogReader._request_starts),
    ("new prompt", rf"\| new prompt, .*n_tokens = {_COUNT}", LogReader._prompt),
    (
        "prompt processing",
        rf"\| prompt processing(?:.* / {_FIGURE} tokens per second)?",
        LogReader._prompt_advances,
    ),
    (
        "t/s",
        rf"n_(?:gen|decoded) = +{_COUNT}, tg = +{_FIGURE} t/s(?:, tg_3s = +{_FIGURE})?",
        LogReader._answer_advances,
    ),
    (
        "prompt eval time",
        rf"prompt eval time = .*/ +{_COUNT} tokens .*, +{_FIGURE} tokens per",
        LogReader._prompt_timed,
    ),
    (
        "  eval time",
        rf"  eval time = .*/ +{_COUNT} tokens .*, +{_FIGURE} tokens per",
        LogReader._answer_timed,
    ),
    ("draft acceptance", rf"\( *{_COUNT} accepted / +{_COUNT} generated", LogReader._drafts),
    (
        "stop processing",
        rf"id +(\d+) \| task \d+ \| stop processing: n_\w+ = {_COUNT}",
        LogReader._request_ends,
    ),
    ("all slots are idle", r"all slots are idle", LogReader._idles),
)
_RULES = tuple((word, re.compile(pattern), apply) for word, pattern, apply in _TABLE)
