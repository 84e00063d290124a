"""Facts about each architecture that llama.cpp hard-codes and GGUF files do not state."""

from dataclasses import dataclass
from enum import Enum, auto

from fitroom.core.shape import Purpose
from fitroom.models.gguf.header import Header


class Recurrence(Enum):
    """Which layers keep a state of fixed size."""

    NONE = auto()
    ALL = auto()
    BESIDE_ATTENTION = auto()  # every layer has both
    WITHOUT_KV_HEADS = auto()
    WITHOUT_KV_HEADS_OR_FFN = auto()  # some layers hold only a feed-forward network
    BETWEEN_ATTENTION = auto()  # all layers except one in each `full_attention_interval`


@dataclass(frozen=True)
class Family:
    recurrence: Recurrence = Recurrence.NONE
    # One layer in this many has full attention, and the others a sliding window. With 0, no
    # layer has full attention. None means that the engine ignores a window that the file names.
    window_period: int | None = None
    full_attention_first: bool = False  # in each period; otherwise it comes last
    window: int = 0  # the default, where the file names none
    forced_window: int = 0  # overrides the window that the file names
    layers_with_kv: int | None = None  # later layers reuse an earlier one's cache


_PLAIN = """
    apertus arcee arctic baichuan bailingmoe bailingmoe2 bitnet bloom chameleon chatglm codeshell
    cogvlm command-r dbrx deci deepseek deepseek2 dots1 ernie4_5 ernie4_5-moe exaone falcon gemma
    glm4 glm4moe gpt2 gptneox granite granitemoe grok grovemoe hunyuan-dense hunyuan-moe hunyuan_vl
    internlm2 jais jais2 llama maincoder minicpm minicpm3 minimax-m2 mistral3 mistral4 mpt nemotron
    olmo olmoe openelm orion paddleocr pangu-embedded phi2 phi3 phimoe plamo plm qwen qwen2 qwen2moe
    qwen2vl qwen3 qwen3moe qwen3vl qwen3vlmoe refact seed_oss smollm3 stablelm starcoder starcoder2
    xverse
"""
_GROUPS = {
    _PLAIN: Family(),
    "gemma2": Family(window_period=2, window=4096),
    "gemma3": Family(window_period=6),
    "gemma3n": Family(window_period=5, layers_with_kv=20),
    "dflash gemma4 mimo2 step35": Family(window_period=0),  # their files list the layers
    "gpt-oss": Family(window_period=2),
    "afmoe cohere2 exaone4 exaone-moe mellum muse-glimmer olmo2": Family(window_period=4),
    "cohere2moe laguna": Family(window_period=4, full_attention_first=True),
    "llama4": Family(window_period=4, window=8192),
    "plamo3": Family(window_period=8),
    "smallthinker": Family(window_period=4, full_attention_first=True, forced_window=4096),
    "arwkv7 mamba mamba2 rwkv6 rwkv6qwen2 rwkv7": Family(Recurrence.ALL),
    "falcon-h1": Family(Recurrence.BESIDE_ATTENTION),
    "granitehybrid jamba kimi-linear lfm2moe plamo2": Family(Recurrence.WITHOUT_KV_HEADS),
    "lfm2": Family(Recurrence.WITHOUT_KV_HEADS, window_period=0),
    "nemotron_h nemotron_h_moe": Family(Recurrence.WITHOUT_KV_HEADS_OR_FFN),
    "qwen3next qwen35 qwen35moe": Family(Recurrence.BETWEEN_ATTENTION),
}
FAMILIES = {name: family for names, family in _GROUPS.items() for name in names.split()}

# An MTP head with an architecture of its own is named after its model's, plus this suffix.
ASSISTANT = "-assistant"
_LATER_HEADS = """
    bailingmoe3 cohere2moe deepseek2 deepseek32 deepseek4 gemma4 glm-dsa glm4moe glm5-next hy_v3
    mimo2 nemotron_h_moe qwen3next qwen4exp step35
"""
# The oldest build that is known to draft with each architecture's MTP head; 0 is any with MTP.
MTP_BUILDS = {"qwen35": 0, "qwen35moe": 0} | dict.fromkeys(_LATER_HEADS.split(), 11_669)


_DRAFTERS = ("dflash", "dspark", "eagle3")  # by the start of the architecture's name
_ENCODERS = ("bert", "-embed", "-embedding", "t5encoder")  # by its end


def purpose_of(header: Header) -> Purpose:
    """Return whether the file is a chat model, an embedding model or a draft model."""
    architecture = str(header.metadata.get("general.architecture", ""))
    if architecture.startswith(_DRAFTERS) or architecture.endswith("-assistant"):
        return "drafting"
    # A decoder such as Qwen3-Embedding differs from its chat model only in this setting.
    pools = header.metadata.get(f"{architecture}.pooling_type") in (1, 2, 3, 4)
    if pools or "bert-" in architecture or architecture.endswith(_ENCODERS):
        return "embedding"
    return "chat"
