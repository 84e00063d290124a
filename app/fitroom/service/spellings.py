"""The ways in which people and clients spell a model's name. This module does no I/O."""

import difflib
import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import PurePath

from fitroom.core.model import Model
from fitroom.engines.interface import CURRENT_MODEL

# Routers such as LiteLLM put one of these before the name, and Ollama puts a hub's host there.
_PROVIDER = re.compile(
    r"^((fitroom|openai|anthropic|azure|ollama|ollama_chat|lm_?studio|hosted_vllm|llama\.?cpp"
    r"|local|models|library|hf|hf\.co|huggingface|huggingface\.co)[/:])+"
)
# Ollama's default tag, and Claude Code's mark for a long context.
_ENDING = re.compile(r"(:latest|\[1m\])$")
_SHARD = re.compile(r"-\d{5}-of-\d{5}$")
# Names that clients have built in. Open models such as gpt-oss and gpt-j are not among them.
_HOSTED = re.compile(
    r"(gpt-([3-9]|\d\d)|chatgpt-|o[1-9](-|$)|codex-|claude-|gemini-|grok-\d)[a-z0-9.@-]*"
    r"|(text-embedding-(ada|\d)|text-davinci|davinci-|babbage-|whisper-1)[a-z0-9.-]*"
    r"|(local|default|loaded)([-_]model)?|model|auto|opus|sonnet|haiku"
)


@lru_cache(maxsize=256)
def bare(name: str) -> str:
    """Return the name without what clients put around it."""
    return _ENDING.sub("", _PROVIDER.sub("", name.strip().casefold()))


def is_hosted(name: str) -> bool:
    return _HOSTED.fullmatch(bare(name)) is not None


def means_chosen(name: str) -> bool:
    return bare(name) in ("", CURRENT_MODEL)


@lru_cache(maxsize=2048)
def plain(text: str) -> str:
    """Return the text in lower case, with one dash for each run of punctuation."""
    return re.sub(r"([^\w.]|_)+", "-", text.casefold()).strip("-")


def is_spelling_of_id(name: str, model_id: str) -> bool:
    """The listing's `display_name` is one, since it differs from the id only in punctuation."""
    return plain(model_id) in (plain(name), plain(bare(name)))


def is_location_of(name: str, model: Model) -> bool:
    places = (model.ref, str(model.path or model.ref))
    return any(place.casefold() in (name.strip().casefold(), bare(name)) for place in places)


def is_spelling_of(name: str, model: Model) -> bool:
    """Return whether the name fits this model. It may also fit the model's other quants."""
    owner, _, last = bare(name).replace("\\", "/").rpartition("/")
    if "/" in owner.strip("/") or name.strip().startswith(("/", "\\", ".", "~")):
        return False  # It is a path, which names one file and no other of the same name.
    repo = (model.files[0].repo or "").casefold()
    repo_owner, _, repo_name = repo.rpartition("/")
    if owner and repo_owner and owner != repo_owner and "-gguf" in last:
        return False  # It is another publisher's conversion.
    # A file that was here before it got a hub's name may have another name on the disk.
    stems = {PurePath(each).stem for each in (model.files[0].name, model.path) if each}
    titles = {model.name, repo_name, repo_name.removesuffix("-gguf")} - {""}
    spellings = {*stems, *(_SHARD.sub("", stem) for stem in stems), *titles}
    spellings |= {f"{title} {model.quant}" for title in titles}
    asked = (last.removesuffix(".gguf"), last.replace("-gguf", ""))
    return not {plain(each) for each in asked}.isdisjoint(map(plain, spellings))


def nearest(name: str, ids: Iterable[str], count: int = 3) -> list[str]:
    asked = plain(bare(name))[:100]

    def likeness(model_id: str) -> float:
        forms = (model_id, model_id.partition(":")[0])
        return max(difflib.SequenceMatcher(None, asked, plain(form)).ratio() for form in forms)

    return sorted(ids, key=likeness, reverse=True)[:count]
