"""What publishers' file names say: the quant, the shard, and whether it is a model at all."""

import functools
import re
from dataclasses import dataclass
from typing import Literal

Role = Literal["model", "projector", "mtp_head", "other"]

MAX_NAME_BYTES = 240  # most file systems take 255, and a partial file adds a suffix
MAX_FOLDERS = 8
_SHARD = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.I)
_TIER = r"(?:Nano|Micro|Mini|Compact|Balanced|Quality)"
_APEX = re.compile(rf"(?<![a-z0-9])APEX(?:[-_]MTP)?[-_](I[-_])?({_TIER})(?![a-z0-9])", re.I)
_QUANT = re.compile(
    r"(?<![a-z0-9])(?:UD[-_])?"
    r"(?:[IPT]?Q[1-8](?:_(?:[0148]|K(?:SS|[LST])?|NL|X{0,2}[SML]|P|R[48]|G[0-9]{2,3}))+"
    r"|(?:MX|NV)FP4(?:_MOE)?|B?F16|FP16|FP?32)"
    r"(?:[-_.][0-9]{1,2}(?:\.[0-9]{1,3})?bpw)?"
    r"(?![a-z0-9])",
    re.I,
)
_ROLES: tuple[tuple[Role, re.Pattern[str]], ...] = (
    ("projector", re.compile(r"mmproj", re.I)),
    ("mtp_head", re.compile(r"^mtp[-_.]|[-_.]mtp[-_](?:head|only)", re.I)),
    ("other", re.compile(r"^(?:dflash|dspark|eagle3?|imatrix|ggml-vocab)(?:[-_.]|$)", re.I)),
)
_FILLER = re.compile(r"(?<![a-z0-9])(?:mmproj|mtp|model|gguf|head|only)(?![a-z0-9])", re.I)
_UNSAFE = re.compile(r'[\x00-\x1f\x7f\ud800-\udfff\\:*?"<>|]|[. ]$|^$')
_DEVICE = re.compile(r"(?:con|prn|aux|nul|com[0-9¹²³]|lpt[0-9¹²³]) *(?:\.|$)", re.I)


@dataclass(frozen=True)
class FileName:
    whole: str  # the path without the shard's number, which all the shards of a model share
    stem: str
    base: str  # the stem without the quant
    quant: str | None
    role: Role
    shard: int  # from 1
    shards: int


@functools.lru_cache(maxsize=32_768)
def read_name(name: str) -> FileName:
    """Parse a GGUF file's name. `name` is a path with forward slashes."""
    split = _SHARD.fullmatch(name)
    whole = split[1] if split else re.sub(r"\.gguf$", "", name, flags=re.I)
    folder, _, stem = whole.rpartition("/")
    quant, base = _quant(stem)
    role: Role = next((role for role, pattern in _ROLES if pattern.search(stem)), "model")
    if quant is None and role == "model" and "imatrix" in stem.lower():
        role = "other"  # with a quant, the word only says how that was made
    shard = int(split[2]) if split else 1
    shards = max(int(split[3]), 1) if split else 1
    quant = quant or _quant(folder.rpartition("/")[2])[0]
    return FileName(whole, stem, base or stem, quant, role, shard, shards)


def _quant(stem: str) -> tuple[str | None, str]:
    """Return the quant's label in a stem, and the stem without it."""
    match = _APEX.search(stem)
    if match:
        quant = f"APEX-{'I-' if match[1] else ''}{match[2].title()}"
    else:
        matches = list(_QUANT.finditer(stem))
        if not matches:
            return None, stem
        match = matches[-1]
        quant = match[0].upper().replace("UD_", "UD-").replace("BPW", "bpw")
    return quant, (stem[: match.start()].rstrip("-_. ") + stem[match.end() :]).strip("-_. ")


def shard_name(name: str, number: int) -> str:
    """Return the name of shard `number` of the model that `name` belongs to."""
    split = _SHARD.fullmatch(name)
    return f"{split[1]}-{number:05}-of-{split[3]}{split[4]}" if split else name


def missing_shards(names: list[str]) -> str:
    """Name the shards that `names`, all of one model, lack. Empty if there are none."""
    have = {read_name(name).shard for name in names}
    lacking = [n for n in range(1, read_name(names[0]).shards + 1) if n not in have]
    listed = ", ".join(shard_name(names[0], number) for number in lacking[:3])
    return f"{listed} and {len(lacking) - 3} more" if len(lacking) > 3 else listed


def comparable_name(name: str) -> str:
    """Return a model's name without case, punctuation, quant or filler words, for comparing."""
    return re.sub(r"[\W_]", "", _FILLER.sub("", _quant(name)[1])).casefold()


def is_safe(name: str) -> bool:
    """Return whether a hub's file name stays in its folder and means the same on every system."""
    parts = name.split("/")
    return len(parts) <= MAX_FOLDERS and not any(
        _UNSAFE.search(part) or _DEVICE.match(part) or len(part.encode()) > MAX_NAME_BYTES
        for part in parts
    )
