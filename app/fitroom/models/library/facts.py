"""What the library stores from a header: the file's role, and which files it goes with."""

from dataclasses import dataclass
from pathlib import Path

from fitroom.core.errors import FitroomError
from fitroom.models.gguf.families import ASSISTANT, purpose_of
from fitroom.models.gguf.header import Header, Landmarks, read_header
from fitroom.models.names import Role, comparable_name

VERSION = 2  # of Facts; a record with another version is read again from its file
_NAME_KEYS = ("general.name", "general.base_model.0.name")
_OTHER_TYPES = ("adapter", "imatrix")
_OLLAMA_ARCHITECTURES = ("gptoss", "mllama")


@dataclass(frozen=True)
class Facts:
    role: Role = "model"
    architecture: str = ""  # for a projector, its type
    name: str = ""
    likenesses: tuple[str, ...] = ()  # its own name and its base model's, in comparable form
    width: int = 0  # of the text model's embeddings, which a projector must produce
    blocks: int = 0  # without the MTP blocks; 0 for a head that does not say which model's
    has_mtp: bool = False
    quant: str = ""  # the type of most of its bytes
    ollama_only: bool = False
    embeds: bool = False
    version: int = VERSION
    error: tuple[str, str] | None = None  # code and message, where the header cannot be read


def read_facts(path: Path, landmarks: Landmarks | None = None) -> Facts:
    """Read a file's facts. A failure is returned in `Facts.error`, not raised."""
    try:
        return facts_of(read_header(path, landmarks))
    except FitroomError as error:
        return Facts(error=(error.code, error.message))
    except OSError as error:
        return Facts(error=("unreadable_file", f"Cannot read {path}: {error.strerror}."))


def facts_of(header: Header) -> Facts:
    def text(key: str) -> str:
        value = header.metadata.get(key)
        return value[:200] if isinstance(value, str) else ""

    def number(key: str) -> int:
        value = header.metadata.get(key)
        return value if isinstance(value, int) else 0

    architecture = text("general.architecture")
    name = text("general.name")
    likenesses = tuple(filter(None, (comparable_name(text(key)) for key in _NAME_KEYS)))
    if architecture == "clip":
        kind = text("clip.projector_type") or text("clip.vision.projector_type")
        width = number("clip.vision.projection_dim") or number("clip.audio.projection_dim")
        return Facts("projector", kind, name, likenesses, width)
    if architecture.endswith(ASSISTANT):
        width = number(f"{architecture}.embedding_length_out")
        if width:
            return Facts("mtp_head", architecture.removesuffix(ASSISTANT), name, likenesses, width)
    tensors = {tensor.name for tensor in header.tensors}
    split = number("split.count") > 1
    if (
        text("general.type") in _OTHER_TYPES
        or purpose_of(header) == "drafting"
        or not (split or (tensors and architecture))
    ):
        return Facts("other", architecture, name, width=number(f"{architecture}.embedding_length"))
    mtp_blocks = number(f"{architecture}.nextn_predict_layers")
    # A shard's head may lie in another shard, so there the setting has to be believed.
    has_mtp = mtp_blocks > 0 and (split or any(".nextn." in tensor for tensor in tensors))
    is_head = has_mtp and not split and not any(t.startswith("blk.0.") for t in tensors)
    sections = header.metadata.get(f"{architecture}.rope.dimension_sections")
    ollama_only = (
        architecture in _OLLAMA_ARCHITECTURES
        or (isinstance(sections, tuple) and len(sections) == 3)
        or any(tensor.startswith("v.blk.") for tensor in tensors)
    )
    return Facts(
        "mtp_head" if is_head else "model",
        architecture,
        name,
        likenesses,
        number(f"{architecture}.embedding_length"),
        number(f"{architecture}.block_count") - mtp_blocks,
        has_mtp,
        _commonest_type(header),
        embeds=purpose_of(header) == "embedding",
        ollama_only=ollama_only,
    )


def _commonest_type(header: Header) -> str:
    totals: dict[str, int] = {}
    for tensor in header.tensors:
        totals[tensor.type] = totals.get(tensor.type, 0) + tensor.size_bytes
    return max(totals, key=totals.__getitem__, default="")
