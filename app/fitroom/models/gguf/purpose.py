"""What a model is for, which its header says and its name may not."""

from fitroom.domain.shape import Purpose
from fitroom.models.gguf.header import Header

_DRAFTERS = ("dflash", "dspark", "eagle3")  # by the start of the architecture's name
_ENCODERS = ("bert", "-embed", "-embedding", "t5encoder")  # by its end


def purpose_of(header: Header) -> Purpose:
    architecture = str(header.metadata.get("general.architecture", ""))
    if architecture.startswith(_DRAFTERS) or architecture.endswith("-assistant"):
        return "drafting"
    # A decoder such as Qwen3-Embedding differs from its chat model only in this setting.
    pools = header.metadata.get(f"{architecture}.pooling_type") in (1, 2, 3, 4)
    return (
        "embedding"
        if pools or "bert-" in architecture or architecture.endswith(_ENCODERS)
        else "chat"
    )
