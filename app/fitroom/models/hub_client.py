"""Listing and search through huggingface_hub.

Its requests travel through our own session, which brings cancelling, time limits, the system's
certificates and a visible wait on 429, and which sends no telemetry.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from itertools import islice
from typing import Any, TypeVar

import httpx2
import huggingface_hub
import requests
from huggingface_hub import HfApi, ModelCardData, ModelInfo
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.hf_api import BlobLfsInfo, RepoFile

from fitroom.domain.errors import FitroomError, Fix
from fitroom.domain.model import ModelFile
from fitroom.domain.task import Progress, Task
from fitroom.models.address import Address, is_repo
from fitroom.models.hub import Hub
from fitroom.models.listing import FileListing
from fitroom.models.names import is_safe
from fitroom.transfer.download import linked_sha256
from fitroom.transfer.http import is_loopback, session
from fitroom.transfer.retry import RetryPolicy, check_not_busy, host_of, retry

T = TypeVar("T")
MAX_ANSWER_BYTES = 20_000_000
MAX_FILES = 5_000  # of weights, in one repository
MAX_TREE_ENTRIES = 100_000
MAX_RESULTS = 30
_MAX_ASKED_SINGLY = 200
_Facts = tuple[int | None, str | None]  # a size and a sha256
_caller: ContextVar[tuple[Hub, requests.Session, RetryPolicy]] = ContextVar("caller")


class _ThroughOurSession(httpx2.BaseTransport):
    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        hub, client, policy = _caller.get()
        url, body = str(request.url), bytearray()
        headers = hub.headers_for(url)
        with client.get(url, headers=headers, stream=True, timeout=policy.timeout) as response:
            check_not_busy(response)
            for chunk in response.iter_content(1 << 16):
                body += chunk
                if len(body) > MAX_ANSWER_BYTES:
                    raise _too_large(f"{MAX_ANSWER_BYTES // 10**6} MB")
        kept = [
            (k, v) for k, v in response.headers.items() if k.lower() in ("link", "x-error-code")
        ]
        if response.status_code == 200:
            body = bytearray(json.dumps(json.loads(body, object_hook=_completed)).encode())
        return httpx2.Response(response.status_code, headers=kept, content=bytes(body))


def _completed(entry: dict[str, Any]) -> dict[str, Any]:
    """huggingface_hub insists on fields that we never read, and that a mirror may leave out."""
    if isinstance(lfs := entry.get("lfs"), dict):
        sha256 = lfs.get("sha256") or lfs.get("oid")
        entry["lfs"] = {"size": entry.get("size"), "pointerSize": 0, **lfs}
        entry["lfs"] |= {"sha256": sha256, "oid": sha256}
    if "path" in entry:
        return {"type": "file", "oid": "", "size": None, **entry}
    return (
        {"id": entry.get("modelId", ""), **entry}
        if {"siblings", "modelId"} & entry.keys()
        else entry
    )


huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
huggingface_hub.set_client_factory(
    lambda: httpx2.Client(transport=_ThroughOurSession(), trust_env=False)
)


class HubClient:
    def __init__(self, hub: Hub, task: Task, policy: RetryPolicy) -> None:
        self._hub, self._task, self._policy = hub, task, policy
        self._api = HfApi(endpoint=hub.endpoint, token=False)
        self._host = host_of(hub.endpoint)

    def search(self, words: str) -> tuple[str, ...]:
        """GGUF repositories, the most downloaded first."""

        def ask() -> tuple[str, ...]:
            found = self._api.list_models(
                search=words, filter="gguf", sort="downloads", limit=MAX_RESULTS
            )
            return tuple(model.id for model in found if is_repo(model.id))

        try:
            return self._call(ask)
        except HfHubHTTPError as error:
            status = error.response.status_code
            message = f"{self._host} refused the search ({status}). Paste owner/repo instead."
            raise FitroomError("search_failed", message) from error

    def listing(self, address: Address) -> FileListing:
        try:
            return self._call(lambda: self._list(address))
        except HfHubHTTPError as error:
            refusal = self._refusal(error, address)
        if refusal.code == "unknown_repository" and (spelt := self._spelling(address.repo)):
            return self.listing(replace(address, repo=spelt))
        raise refusal

    def _spelling(self, repo: str) -> str | None:
        """The hub redirects a name in other letter case; a mirror may not."""
        try:
            found = self.search(repo.partition("/")[2])
        except FitroomError:
            self._task.cancel.check()
            return None
        alike = [name for name in found if name.casefold() == repo.casefold()]
        return alike[0] if alike and repo not in alike else None

    def _list(self, address: Address, suffix: str = ".gguf") -> FileListing:
        """Mirrors leave out routes and fields, so each of three sources fills the last's gaps."""
        try:
            info = self._api.model_info(address.repo, revision=address.branch, files_metadata=True)
        except HfHubHTTPError as error:
            if error.response.status_code != 404 or "X-Error-Code" in error.response.headers:
                raise
            info = ModelInfo(id=address.repo)  # type: ignore[no-untyped-call]
        repo = info.id if is_repo(info.id) else address.repo
        commit = info.sha if re.fullmatch(r"[0-9a-f]{7,64}", info.sha or "") else None
        siblings = [file for file in info.siblings or () if file.rfilename.lower().endswith(suffix)]
        facts = {file.rfilename: _facts(file.size, file.lfs) for file in siblings}
        if info.siblings is None:
            facts = self._tree(repo, commit or address.branch, suffix)
        elif not all(sha256 for _, sha256 in facts.values()):
            with suppress(HfHubHTTPError):
                facts |= self._tree(repo, commit or address.branch, suffix)
        if len(facts) > MAX_FILES:
            raise _too_large(f"{MAX_FILES:,} files")
        revision = commit or address.branch or "main"
        listed = (
            ModelFile(name, *known, repo, revision, branch=address.branch)
            for name, known in facts.items()
        )
        files = tuple(
            self._asked_singly(file) if number < _MAX_ASKED_SINGLY else file
            for number, file in enumerate(listed)
        )
        card = info.card_data or ModelCardData()
        tagged = (tag[8:] for tag in info.tags or () if tag.startswith("license:"))
        licence = card.get("license_name") or card.get("license") or next(tagged, None)
        licence = ", ".join(licence) if isinstance(licence, list) else licence
        ref = replace(address, repo=repo).ref
        return FileListing(ref, files, str(licence)[:100] if licence else None, bool(info.gated))

    def _tree(self, repo: str, revision: str | None, suffix: str) -> dict[str, _Facts]:
        entries = self._api.list_repo_tree(repo, recursive=True, revision=revision)
        return {
            entry.path: _facts(entry.size, entry.lfs)
            for entry in islice(entries, MAX_TREE_ENTRIES)
            if isinstance(entry, RepoFile) and entry.path.lower().endswith(suffix)
        }

    def _asked_singly(self, file: ModelFile) -> ModelFile:
        if (file.size_bytes and file.sha256) or not is_safe(file.name):
            return file
        source, (_, client, policy) = self._hub.source(file), _caller.get()
        headers = {**source.headers, "Accept-Encoding": "identity"}
        response = client.head(
            source.url, headers=headers, timeout=policy.timeout, allow_redirects=True
        )
        length = response.headers.get("Content-Length", "")
        if response.status_code != 200 or not re.fullmatch(r"[1-9][0-9]{0,14}", length):
            return file
        # A hub that serves the file itself gives the sha256 as its ETag.
        own = "" if response.history else response.headers.get("ETag", "").strip('"')
        return replace(
            file,
            size_bytes=file.size_bytes or int(length),
            sha256=file.sha256 or linked_sha256(response) or _sha256(own),
        )

    def _call(self, ask: Callable[[], T]) -> T:
        def attempt() -> T:
            with session(self._task.cancel, direct=is_loopback(self._hub.endpoint)) as client:
                caller = _caller.set((self._hub, client, self._policy))
                try:
                    return ask()
                except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
                    message = (
                        f"{self._host} did not answer as a model hub does. "
                        "Sign in to the network, or check the mirror in Settings."
                    )
                    raise FitroomError("bad_answer", message, Fix.RETRY) from error
                finally:
                    _caller.reset(caller)

        def waiting(sentence: str) -> None:
            self._task.report(Progress(sentence))

        return retry(attempt, self._hub.endpoint, self._task, self._policy, waiting)

    def _refusal(self, error: HfHubHTTPError, address: Address) -> FitroomError:
        status, code = error.response.status_code, error.response.headers.get("X-Error-Code")
        if code == "RevisionNotFound":
            message = f"{address.repo} has no branch or commit called {address.branch}."
            return FitroomError("unknown_revision", message)
        if code == "GatedRepo":
            message = (
                f"{address.repo} is gated. Accept its terms on its model card, and put an access "
                "token of that account in Settings or in HF_TOKEN."
            )
            return FitroomError("gated", message, Fix.OPEN_SETTINGS)
        if status == 401 and self._hub.token and code != "RepoNotFound":
            message = f"{self._host} refused the access token. Replace it in Settings or HF_TOKEN."
            return FitroomError("bad_token", message, Fix.OPEN_SETTINGS)
        if status in (401, 403, 404):
            message = (
                f"{self._host} has no repository called {address.repo}. "
                "Check the spelling; a private one needs an access token."
            )
            return FitroomError("unknown_repository", message)
        return FitroomError("server_error", f"{self._host} answered {status}.", Fix.RETRY)


def _facts(size: int | None, lfs: BlobLfsInfo | None) -> _Facts:
    size, sha256 = (lfs.size, _sha256(str(lfs.sha256))) if lfs else (size, None)
    return size if isinstance(size, int) and 0 < size < 1 << 50 else None, sha256


def _sha256(text: str) -> str | None:
    found = re.fullmatch(r"(?:sha256:)?([0-9a-f]{64})", text.lower())
    return found[1] if found else None


def _too_large(limit: str) -> FitroomError:
    return FitroomError("too_large", f"The hub's listing is over the limit of {limit}.")
