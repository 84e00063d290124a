"""The Ollama that is running, or else one that we start and stop."""

import re
import time
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from urllib.parse import urlsplit

from fitroom.core.caller import variables
from fitroom.core.cancel import Cancel
from fitroom.core.errors import FitroomError, Fix
from fitroom.engines.ollama.api import OllamaApi
from fitroom.net.http import is_loopback
from fitroom.net.ports import LOOPBACK, free_port, http_url, reached_at
from fitroom.process.log import EngineLog
from fitroom.process.programs import on_path
from fitroom.process.supervised import SupervisedProcess

_PORT = 11434
_START_S = 60
_NEWEST_WITHOUT_MTP = (0, 24)
_ENVIRONMENT = {
    "OLLAMA_NO_CLOUD": "1",  # or it calls home as it starts
    "OLLAMA_NOPRUNE": "1",  # or it deletes what another Ollama is half-way through fetching
    "OLLAMA_KEEP_ALIVE": "-1",
}


def ollama_url() -> str:
    """OLLAMA_HOST, as Ollama's own client reads it."""
    host = variables().get("OLLAMA_HOST", "").strip(" \"'")
    try:
        parts = urlsplit(host if "://" in host else f"//{host}")
        port = parts.port or {"http": 80, "https": 443, "": _PORT}[parts.scheme]
    except (ValueError, KeyError) as error:
        raise FitroomError("bad_address", f"OLLAMA_HOST is not an address: “{host}”.") from error
    url = http_url(reached_at(parts.hostname or LOOPBACK), port)
    url = url.replace("http", parts.scheme or "http", 1)
    return url + parts.path.rstrip("/")


def find_ollama() -> Path | None:
    places = (
        Path(variables().get("LOCALAPPDATA", "/"), "Programs", "Ollama", "ollama.exe"),
        Path("/Applications/Ollama.app/Contents/Resources/ollama"),
    )
    return on_path("ollama") or next(filter(Path.is_file, places), None)


def running_version(cancel: Cancel) -> str | None:
    with suppress(FitroomError):
        return OllamaApi(ollama_url(), timeout_s=3).version(cancel)
    cancel.check()
    return None


class Daemon:
    """Closing it stops only a daemon that it started."""

    def __init__(
        self,
        program: Path | None,
        cancel: Cancel,
        port: int | None = None,
        log: EngineLog | None = None,
    ) -> None:
        """A `program` is started even if another Ollama is running."""
        self.process: SupervisedProcess | None = None
        self.api = OllamaApi(ollama_url())
        version = None if program else running_version(cancel)
        if version is None:
            program = program or self._installed()
            address = f"{LOOPBACK}:{port or free_port()}"
            self.api = OllamaApi(f"http://{address}")
            environment = _ENVIRONMENT | {"OLLAMA_HOST": address}
            self.process = SupervisedProcess(
                [str(program), "serve"], log or EngineLog(), environment
            )
            try:
                version = self._wait(self.process, cancel)
            except BaseException:
                self.close()
                raise
        self.version = version

    @property
    def is_local(self) -> bool:
        return is_loopback(self.api.url)

    @property
    def drafts(self) -> bool:
        """Whether it can use an MTP head. One that cannot also refuses a file that has one."""
        number = tuple(int(part) for part in re.findall(r"\d{1,6}", self.version)[:2])
        return number > _NEWEST_WITHOUT_MTP

    def ended(self) -> FitroomError | None:
        if self.process is None or (status := self.process.exit_status()) is None:
            return None
        detail = "\n".join(self.process.lines()[-6:])
        return FitroomError(
            "engine_crashed", f"Ollama stopped (status {status}).", Fix.RETRY, detail
        )

    def close(self) -> None:
        if self.process:
            self.process.stop()

    def __enter__(self) -> "Daemon":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        self.close()

    def _installed(self) -> Path:
        if not self.is_local:
            message = f"No Ollama answers at {self.api.url}, which OLLAMA_HOST names."
            raise FitroomError("unreachable", message, Fix.RETRY)
        program = find_ollama()
        if program:
            return program
        message = (
            f"Ollama is neither running at {self.api.url} nor installed. "
            "Get it from ollama.com, or set OLLAMA_HOST to where it runs."
        )
        raise FitroomError("engine_missing", message)

    def _wait(self, process: SupervisedProcess, cancel: Cancel) -> str:
        deadline = time.monotonic() + _START_S
        port = urlsplit(self.api.url).port or 0
        while time.monotonic() < deadline:
            failure = self.ended()
            if failure:
                raise failure
            if process.listens_on(port):
                with suppress(FitroomError):
                    return self.api.version(cancel)
            cancel.sleep(0.03)
        raise FitroomError("engine_timeout", f"Ollama did not start in {_START_S} s.", Fix.RETRY)
