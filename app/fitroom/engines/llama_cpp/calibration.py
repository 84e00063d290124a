"""Keeps what has been learnt about this machine, and hands it to the planner."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import msgspec

from fitroom.core.calibration import Calibration, Correction, GivenUp, Observation
from fitroom.core.caller import Caller, variables
from fitroom.core.engine import Engine
from fitroom.core.machine import Machine
from fitroom.core.measurement import Measurement, Timings
from fitroom.core.plan import Verdict
from fitroom.core.server import Launch
from fitroom.engines.llama_cpp.flag_kinds import uncounted_words
from fitroom.engines.llama_cpp.plain_settings import SETTINGS, model_key
from fitroom.planning.identity import digest, machine_key
from fitroom.planning.in_use import counts, with_answer
from fitroom.planning.replay import observe
from fitroom.planning.sums import sums_of
from fitroom.storage.database import unless_full
from fitroom.storage.workspace import Workspace

T = TypeVar("T")

_DAY_S = 86_400
# Drivers change, and whatever crowded us out once may be gone.
_LIFETIME_S = {
    "observation": 365 * _DAY_S,
    "corrections": 90 * _DAY_S,
    "shortfall": 7 * _DAY_S,
    "pinning_fails": 30 * _DAY_S,
    "cache_refused": 90 * _DAY_S,
    "repack_refused": 90 * _DAY_S,
    "duel_offered": 365 * _DAY_S,
    "checked": 365 * _DAY_S,
    "sound": 365 * _DAY_S,
    "given_up": 90 * _DAY_S,
    "precaution": 7 * _DAY_S,
}
_MOST_OF_A_KIND = 100
_VARYING = ("load mode", "repacking")  # The planner chooses these by the RAM that is free.
_MARGIN_STEP_MIB = 512
_MOST_MARGIN_MIB = 3072
_SUSPICION_S = 900  # Time enough to load a model again, and to fail at the same request.


def load_calibration(workspace: Workspace, machine: Machine, engine: Engine) -> Calibration:
    if not engine.installed:
        return Calibration()
    rows = _StoredRows(workspace, machine, engine)
    return Calibration(
        observations=tuple(filter(counts, rows.read("observation", Observation))),
        corrections=sum(rows.read("corrections", tuple[Correction, ...]), ()),
        margin_mib=max(rows.read("shortfall", int), default=0),
        pinning_fails=any(rows.read("pinning_fails", bool)),
        cache_refused=frozenset(rows.read("cache_refused", str)),
        repack_refused=frozenset(rows.read("repack_refused", str)),
        given_up=(*rows.read("precaution", GivenUp), *rows.read("given_up", GivenUp)),
    )


def record_measurement(workspace: Workspace, launch: Launch, measurement: Measurement) -> None:
    """From now on this launch shows the measured speed, and others are corrected by it."""
    machine = launch.machine
    engine = launch.engine
    shape = launch.known_shape
    seen = observe(machine, shape, launch.options, engine.capabilities, launch.plan, measurement)
    if seen:
        seen = replace(seen, title=f"{launch.model.name} {launch.model.quant}")
        subject = f"{seen.model_key} {seen.settings_key}"
        _StoredRows(workspace, machine, engine).write("observation", subject, seen)


def record_answer(workspace: Workspace, launch: Launch, answer: Timings) -> None:
    """Add an undisturbed answer's speeds to those of its model. Only figures are stored."""
    rows = _StoredRows(workspace, launch.machine, launch.engine)
    flags = uncounted_words(launch.options.raw_flags)
    seen = with_answer(launch, flags, list(rows.read("observation", Observation)), answer)
    if seen:
        seen = replace(seen, title=f"{launch.model.name} {launch.model.quant}")
        rows.write("observation", f"{seen.model_key} {seen.settings_key}", seen)


def record_corrections(
    workspace: Workspace, launch: Launch, flags: tuple[str, ...], found: Sequence[Correction]
) -> None:
    subject = f"{sums_of(launch.known_shape).key} {launch.plan.context}"
    subject += f" {digest(flags)}" * bool(flags)
    corrections = [replace(correction, flags=flags) for correction in found]
    _StoredRows(workspace, launch.machine, launch.engine).write("corrections", subject, corrections)


def record_shortfall(workspace: Workspace, machine: Machine, launch: Launch) -> None:
    """Our own plan ran out of memory, so the next ones keep more free."""
    rows = _StoredRows(workspace, machine, launch.engine)
    margin_mib = max(rows.read("shortfall", int), default=0)
    rows.write("shortfall", "", min(2 * margin_mib or _MARGIN_STEP_MIB, _MOST_MARGIN_MIB))


def record_pinning_failure(workspace: Workspace, launch: Launch) -> None:
    _StoredRows(workspace, launch.machine, launch.engine).write("pinning_fails", "", True)


def withdraw_pinning_failure(workspace: Workspace, launch: Launch) -> None:
    """The card is full without pinned RAM too, so a failure a moment ago was wrongly blamed."""
    rows = _StoredRows(workspace, launch.machine, launch.engine)
    rows.forget_since("pinning_fails", time.time() - _SUSPICION_S)


def refuse_cache(workspace: Workspace, launch: Launch) -> None:
    """The planner no longer chooses the expert cache for this model. The user still can."""
    key = sums_of(launch.known_shape).key
    _StoredRows(workspace, launch.machine, launch.engine).write("cache_refused", key, key)


def refuse_repack(workspace: Workspace, launch: Launch) -> None:
    key = sums_of(launch.known_shape).key
    _StoredRows(workspace, launch.machine, launch.engine).write("repack_refused", key, key)


def claim_duel_offer(workspace: Workspace, launch: Launch) -> bool:
    """True the first time that it is asked for a model."""
    rows = _StoredRows(workspace, launch.machine, launch.engine)
    key = sums_of(launch.known_shape).key
    is_first = key not in rows.read("duel_offered", str)
    if is_first:
        rows.write("duel_offered", key, key)
    return is_first


def record_given_up(workspace: Workspace, launch: Launch, entry: GivenUp, is_proven: bool) -> None:
    """Later plans for the model on the launch's engine do without this setting."""
    rows = _StoredRows(workspace, launch.machine, launch.engine)
    kind = "given_up" if is_proven else "precaution"
    rows.write(kind, f"{entry.model_key} {entry.setting}", entry)


def record_check(workspace: Workspace, launch: Launch, passed: bool) -> None:
    """Note that this kind of plan needs no further check, because it passed or none did better."""
    rows = _StoredRows(workspace, launch.machine, launch.engine)
    rows.write("checked", _kind_of_plan(launch), passed)
    if passed:
        rows.write("sound", model_key(launch.model), True)


def is_checked(workspace: Workspace, launch: Launch) -> bool:
    """Return whether the answers of this model, engine and kind of plan have been checked."""
    rows = _StoredRows(workspace, launch.machine, launch.engine)
    return rows.has("checked", _kind_of_plan(launch))


def has_answered_soundly(workspace: Workspace, launch: Launch, engine: Engine) -> bool:
    """Return whether the launch's model has passed a check on this engine, with any plan."""
    return _StoredRows(workspace, launch.machine, engine).has("sound", model_key(launch.model))


def _kind_of_plan(launch: Launch) -> str:
    """Return a key for all that decides which of the engine's code runs.

    It leaves out the context and the exact placement, which follow the free memory.
    """
    plan = launch.plan
    options = plan.options
    paths = [file.path for file in launch.model.needed(vision=False)]
    paths += [Path(name) for name in (launch.engine.server[0], options.draft_model) if name]
    return digest(
        model_key(launch.model),
        [_modified_at(path) for path in paths if path],
        [setting.in_use(plan) for setting in SETTINGS.values() if setting.name not in _VARYING],
        [device.id for device in plan.devices],
        (plan.verdict is Verdict.GPU, bool(options.n_cpu_moe), plan.slots > 1),
        (options.kv_offload, options.kv_unified, options.swa_full, launch.options.override_tensor),
        (launch.options.repack, launch.options.load_mode),
        options.raw_flags,
        sorted(Caller(None, variables()).engine_variables.items()),
    )


def _modified_at(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return None


class _StoredRows:
    """The rows of one engine on one machine."""

    def __init__(self, workspace: Workspace, machine: Machine, engine: Engine) -> None:
        self._database = workspace.database
        self._owner = machine_key(machine), digest(engine.server, engine.capabilities.build)

    def read(self, kind: str, model: type[T]) -> Iterator[T]:
        rows = self._database.execute(
            "SELECT value FROM calibration WHERE machine = ? AND engine = ? AND kind = ? "
            "AND recorded_at > ? ORDER BY recorded_at DESC LIMIT ?",
            (*self._owner, kind, time.time() - _LIFETIME_S[kind], _MOST_OF_A_KIND),
        )
        for row in rows:
            with suppress(msgspec.DecodeError):  # another version's; planning does without it
                yield msgspec.json.decode(row["value"], type=model)

    def has(self, kind: str, subject: str) -> bool:
        rows = self._database.execute(
            "SELECT 1 FROM calibration WHERE machine = ? AND engine = ? AND kind = ? "
            "AND subject = ? AND recorded_at > ?",
            (*self._owner, kind, subject, time.time() - _LIFETIME_S[kind]),
        )
        return any(rows)

    def write(self, kind: str, subject: str, value: object) -> None:
        with unless_full(), self._database.transaction() as connection:
            connection.execute(
                "DELETE FROM calibration WHERE kind = ? AND recorded_at < ?",
                (kind, time.time() - _LIFETIME_S[kind]),
            )
            connection.execute(
                "INSERT OR REPLACE INTO calibration VALUES (?, ?, ?, ?, ?, ?)",
                (*self._owner, kind, subject, msgspec.json.encode(value).decode(), time.time()),
            )

    def forget_since(self, kind: str, since: float) -> None:
        with unless_full(), self._database.transaction() as connection:
            connection.execute(
                "DELETE FROM calibration "
                "WHERE machine = ? AND engine = ? AND kind = ? AND recorded_at > ?",
                (*self._owner, kind, since),
            )
