"""The ways in which people name a hub repository, one of its quants or one of its files."""

import re
from dataclasses import dataclass
from urllib.parse import parse_qs, unquote, urlsplit

from fitroom.core.errors import FitroomError

MAX_SOURCE_CHARACTERS = 4096
_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co", "hf-mirror.com")
_PART = r"[A-Za-z0-9_](?:[A-Za-z0-9._-]{0,94}[A-Za-z0-9_])?"
_REPO = re.compile(f"{_PART}/{_PART}")
_REF = re.compile(rf"({_PART}/{_PART})(?:@([^\s:]+))?(?::(.*))?")
_FILE_VIEWS = ("tree", "blob", "resolve", "raw", "blame")
_NOT_MODELS = ("datasets", "spaces", "collections", "papers", "docs", "blog")


@dataclass(frozen=True)
class Address:
    repo: str
    branch: str | None = None  # None is main
    pick: str | None = None  # a quant's label, a file or a folder

    @property
    def ref(self) -> str:
        return f"{self.repo}@{self.branch}" if self.branch else self.repo


def is_repo(text: str) -> bool:
    return bool(_REPO.fullmatch(text)) and ".." not in text and "--" not in text


def parse_address(text: str, endpoint: str = "") -> Address | None:
    """Parse a hub address. Return None for other text, which may be a path or search words."""
    if endpoint and text.lower().startswith(f"{endpoint.lower()}/"):
        text = f"hf.co{text[len(endpoint) :]}"
    if text.lower().startswith("hf://"):
        owner, _, rest = text[5:].partition("/")
        name, _, file = rest.partition("/")
        text = f"{owner}/{name}:{file}" if file else f"{owner}/{name}"
    elif re.match(r"https?://", text, re.I):
        return _from_browser(text)
    elif text.lower().partition("/")[0] in _HOSTS:
        return _from_browser(f"https://{text}")
    elif text.lower().endswith(".gguf") and ":" not in text:
        return None
    return _from_ref(text.rstrip("/"))


def _from_ref(text: str) -> Address | None:
    match = _REF.fullmatch(text)
    if match is None or not is_repo(match[1]):
        return None
    return Address(match[1], _branch(match[2]), (match[3] or "").strip() or None)


def _branch(name: str | None) -> str | None:
    return None if not name or name.lower() == "main" else name


def _from_browser(text: str) -> Address:
    refusal = FitroomError(
        "bad_address",
        f"{text} is not the address of a model on Hugging Face. "
        "Those look like https://huggingface.co/owner/repo.",
    )
    try:
        url = urlsplit(text)
    except ValueError:
        raise refusal from None
    parts = [unquote(part) for part in url.path.split("/") if part]
    named = _from_ref("/".join(parts[:2]).removesuffix(".git"))
    if url.hostname not in _HOSTS or named is None or parts[0].lower() in _NOT_MODELS:
        raise refusal
    branch = named.branch
    pick = named.pick
    rest = parts[3:]
    if rest and parts[2].lower() in _FILE_VIEWS:
        length = 3 if rest[0] == "refs" else 1  # as in refs/pr/7
        branch = _branch("/".join(rest[:length]))
        pick = "/".join(rest[length:]) or None
    shown = parse_qs(url.query).get("show_file_info")
    return Address(named.repo, branch, shown[0] if shown else pick)
