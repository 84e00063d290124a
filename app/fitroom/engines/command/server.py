"""Starts a command, finds out what kind of server it is, and watches it.

Nothing is assumed of it but that it stays in the foreground, and serves OpenAI's chat protocol on
the port that it is given. /health, /v1/models and the key are used where it has them.
"""

import ipaddress
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PureWindowsPath

import requests

from fitroom.core import units
from fitroom.core.errors import FitroomError, Fix
from fitroom.core.measurement import DeviceHeld
from fitroom.core.model import Sampling
from fitroom.core.server import Activity, Endpoint, Launch
from fitroom.core.task import Progress, Task
from fitroom.engines.command.memory import MemoryRecords, MemoryWatch, SeenMemory
from fitroom.engines.command.saved import SavedCommand
from fitroom.engines.interface import ServeOptions
from fitroom.engines.llama_cpp.command import with_openable_paths
from fitroom.engines.remote.server import RemoteInfo, RemoteModel, connect
from fitroom.net.chat_api.stream import ChatRequest, stream_chat
from fitroom.net.http import session
from fitroom.net.ports import LOOPBACK, http_url
from fitroom.process.supervised import SupervisedProcess, Watchdog

DIALECT = "local"
_FIRST_POLL_S = 0.05
_LONGEST_POLL_S = 0.5
_DETAIL_LINES = 12
_SIGKILL = 9
# Answering our own checks costs a little, so only steps of these sizes count as work.
_WORK_CPU_S = 10
_WORK_BYTES = 16 * units.MIB
_LOADING_STATUSES = (None, 500, 502, 503, 504)
_NOT_YET = ("unreachable", "timeout", "stream_cut", "server_busy", "rate_limited")
_FIRST_REQUEST = ChatRequest(
    [{"role": "user", "content": "Hello"}], Sampling(0.7, 0.8, 20, 0, 0), False, max_tokens=1
)


class CommandServer:
    def __init__(
        self,
        launch: Launch,
        command: SavedCommand,
        values: Mapping[str, str],
        serving: ServeOptions,
        records: MemoryRecords,
    ) -> None:
        self._launch = launch
        self._name = launch.engine.name
        self._command = command
        self._given_context = int(values["context"])
        self._serving = serving
        self._records = records
        url = http_url(LOOPBACK, serving.port)
        self.endpoint = Endpoint(url, serving.api_key, serving.alias, DIALECT)
        self.notices: tuple[str, ...] = ()
        self.log = serving.log
        self.log.hide(serving.api_key)
        values = {**values, "port": str(serving.port)}
        self.argv = command.argv(values)  # This is shown, so it has no key.
        values["key"] = serving.api_key
        # With this variable a llama-server's replies carry the model's id, and not its path.
        environment = {"LLAMA_ARG_ALIAS": serving.alias} | command.environment(values)
        folder = command.folder if command.folder and Path(command.folder).is_dir() else None
        self._memory = MemoryWatch(launch.machine)
        try:
            argv = with_openable_paths(command.argv(values))
            self._process = SupervisedProcess(argv, self.log, environment, folder=folder)
        except FitroomError as error:
            error.fix = None  # Updating llama.cpp would not help.
            raise
        self.pid = self._process.pid
        self._watchdog = Watchdog(self._process, serving.hang_limits)
        self._stated_context: int | None = None
        self._is_ready = False
        self._looked_at = 0.0
        self._work: object = None

    def wait_until_ready(self, task: Task) -> None:
        task.report(Progress(f"Loading {self._launch.model.name} with {self._name}"))
        pause_s = _FIRST_POLL_S
        while True:
            # Another program may answer on this port, so ask only once it is known to be ours.
            is_listening = self._listens()
            if is_listening and self._answers_first_request(task):
                break
            self._memory.read_gpus()
            # Once it listens, our own requests may be all that it logs.
            progress = (self._work_done(), is_listening or self.log.count)
            failure = self._exit() or self._hang_while_loading(progress, is_listening)
            if failure:
                raise failure
            task.cancel.sleep(pause_s)
            pause_s = min(pause_s * 1.1, _LONGEST_POLL_S)
        self._memory.read_gpus()
        self._record_memory()
        self._is_ready = True
        for notice in self._findings(task):
            task.tell(notice)

    def failure(self, task: Task) -> FitroomError | None:
        failure = self._exit()
        if failure:
            return failure
        if time.monotonic() - self._looked_at >= self._serving.hang_limits.check_s:
            self._looked_at = time.monotonic()
            self._memory.read_ram(self.pid)
            self._work = self._work_done()
        hung = self._watchdog.check(self._work, False, lambda: self._is_alive(task))
        if hung:
            hung.detail = ""  # It would go to Fitroom's log, and the engine's may quote a prompt.
        return hung

    def activity(self) -> Activity:
        return Activity()

    def held(self) -> tuple[DeviceHeld, ...]:
        return self._memory.held

    def stop(self) -> None:
        try:
            if self._is_ready:
                self._is_ready = False
                self._record_memory()
        finally:
            self._process.stop()

    def _listens(self) -> bool:
        """Return whether it listens on its port. Raise if other computers can reach that."""
        hosts = [host for host, port in self._process.listeners() if port == self._serving.port]
        for host in hosts:
            if not _is_loopback(host):
                message = (
                    f"The engine {self._name} listened on {host}, where other computers can reach "
                    "it, so Fitroom stopped it. Give its command the option for this computer "
                    f"only, which is usually --host {LOOPBACK}. Fitroom's own port can be shared."
                )
                raise FitroomError("engine_exposed", message)
        if hosts and not any(host.endswith(LOOPBACK) for host in hosts):
            message = f"The engine {self._name} listens on {hosts[0]}. Have it use {LOOPBACK}."
            raise FitroomError("engine_broken", message)
        return bool(hosts)

    def _answers_first_request(self, task: Task) -> bool:
        """Only a written token shows that the model is loaded. Many servers are healthy sooner."""
        for route in ("/health", "/v1/models"):
            if self._status("GET", route, self.endpoint.api_key, task) in _LOADING_STATUSES:
                return False
        try:
            self._identify(task)
            if self._launch.known_shape.purpose == "chat":
                self._ask_for_a_token(task)
        except FitroomError as error:
            task.cancel.check()
            if error.code in _NOT_YET:
                return False
            if error.code == "unsupported_model":
                raise
            said = " ".join(filter(None, (error.message, error.detail)))
            message = f"The engine {self._name} started, but did not answer a chat request. {said}"
            raise FitroomError("engine_broken", message, detail=self._last_lines()) from error
        return True

    def _identify(self, task: Task) -> None:
        """Learn its name for the model, its context and its dialect."""
        try:
            found = connect(self.endpoint.api_url, self.endpoint.api_key, task.cancel)
        except FitroomError as error:
            if error.code not in ("server_error", "bad_response"):
                raise
            found = RemoteInfo(self.endpoint.api_url)  # It keeps no list that we can read.
        served = self._own_model(found.models)
        self._stated_context = served.context
        dialect = "llama.cpp" if found.dialect == "llama.cpp" else DIALECT
        self.endpoint = replace(self.endpoint, model=served.id, dialect=dialect)

    def _own_model(self, listed: tuple[RemoteModel, ...]) -> RemoteModel:
        """Return the entry for the model that it was started with."""
        model = self._launch.model
        path = str(model.path or model.ref)
        if not listed:
            return RemoteModel(path)
        names = {_plain(name) for name in (path, model.ref, self._serving.alias)}
        named = next((each for each in listed if _plain(each.id) in names), None)
        if named is None and len(listed) > 1 and not self._command.model:
            message = (
                f"The engine {self._name} lists {len(listed)} models, and none of them is "
                f"{model.name}. Give it a command that loads only the model that it is given."
            )
            raise FitroomError("unsupported_model", message)
        return named or listed[0]

    def _ask_for_a_token(self, task: Task) -> None:
        try:
            list(stream_chat(self.endpoint, _FIRST_REQUEST, task.cancel))
        except FitroomError as error:
            if error.code != "server_error" or self.endpoint.dialect != DIALECT:
                raise
            # A strict server refuses the fields that are not in OpenAI's protocol.
            self.endpoint = replace(self.endpoint, dialect="openai")
            list(stream_chat(self.endpoint, _FIRST_REQUEST, task.cancel))

    def _findings(self, task: Task) -> list[str]:
        """Return what the user should know, now that it runs."""
        findings = []
        if self._status("POST", "/v1/chat/completions", "not-the-key", task) not in (401, 403):
            findings.append(
                f"The engine {self._name} does not ask for a key, so other programs on this "
                "computer can use it directly. Fitroom's own port still needs its key."
            )
        for host, port in self._process.listeners():
            if not _is_loopback(host):
                findings.append(
                    f"The engine {self._name} has also opened port {port} to other computers."
                )
        stated = self._stated_context
        if stated and stated < self._launch.plan.context:
            planned = self._launch.plan.context
            findings.append(f"{self._name} has a context of {stated:,} tokens, not {planned:,}.")
        return findings

    def _is_alive(self, task: Task) -> bool:
        """Any status will do, even that of a server without this route."""
        return self._status("GET", "/health", self.endpoint.api_key, task) is not None

    def _status(self, method: str, route: str, key: str, task: Task) -> int | None:
        body = {"model": self.endpoint.model, "messages": _FIRST_REQUEST.messages, "max_tokens": 1}
        try:
            with (
                session(task.cancel, direct=True) as client,
                client.request(
                    method,
                    self.endpoint.url + route,
                    json=body if method == "POST" else None,
                    headers={"Authorization": f"Bearer {key}"},
                    timeout=self._serving.hang_limits.check_s / 2,
                    allow_redirects=False,
                ) as reply,
            ):
                return reply.status_code
        except requests.RequestException:
            return None

    def _work_done(self) -> tuple[int, int]:
        effort = self._process.effort()
        return int(effort.cpu_s // _WORK_CPU_S), effort.loaded_bytes // _WORK_BYTES

    def _hang_while_loading(self, progress: object, is_listening: bool) -> FitroomError | None:
        hung = self._watchdog.check(progress, True, lambda: is_listening)
        if hung is None or is_listening:
            return hung
        others = sorted({port for _, port in self._process.listeners()})
        if others:
            cause = f"It listens on port {others[0]}, so check where its command has {{port}}."
        else:
            cause = "If it runs in a container or in WSL, add its address as a remote server."
        message = f"The engine {self._name} is idle, and has not opened the port it was given."
        return FitroomError("engine_broken", f"{message} {cause}", detail=hung.detail)

    def _exit(self) -> FitroomError | None:
        status = self._process.exit_status()
        if status is None:
            return None
        how = f"signal {-status}" if status < 0 else f"status {status}"
        stopped = f"The engine {self._name} stopped ({how})"
        code = "engine_killed" if status == -_SIGKILL else "engine_crashed"
        if self._is_ready:  # Its last lines may quote a prompt, so they stay in its own log.
            return FitroomError(code, f"{stopped}. Its log may say why.", Fix.RETRY)
        if status < 0:
            return FitroomError(code, f"{stopped} while loading.", Fix.RETRY, self._last_lines())
        if status == 0:
            advice = "Its command must keep running, and not leave the server in the background."
        else:
            advice = "Check its command, and that it can run this model."
        message = f"{stopped} before it answered. {advice}"
        return FitroomError("engine_broken", message, detail=self._last_lines())

    def _last_lines(self) -> str:
        return "\n".join(self._process.lines()[-_DETAIL_LINES:])

    def _record_memory(self) -> None:
        memory = self._memory
        memory.read_ram(self.pid)
        context = self._given_context
        self._records.write(
            SeenMemory(context, self._stated_context, memory.ram_mib, memory.gpus_mib)
        )


def _is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback


def _plain(name: str) -> str:
    """Return a model's name without its folder, its owner and its ending."""
    return PureWindowsPath(name).name.casefold().removesuffix(".gguf")
