"""The words of the trade, explained once for every page that uses them."""

import re

QUANT = (
    "A quant is a compressed copy of a model. A smaller one needs less memory and runs faster, "
    "and differs more from the original."
)
QUALITY = (
    "How close the answers stay to the original's. Below four bits they can lose the topic or "
    "repeat themselves."
)
KL_DIVERGENCE = (
    "KL divergence measures how far a quant's choice of words differs from the original's. "
    "0 is identical, and lower is better."
)
CONTEXT = (
    "The context is how much text the model can hold at once, in tokens. A token is about three "
    "quarters of a word. A longer context needs more memory, for its KV cache."
)
KV_CACHE = (
    "The KV cache is the model's memory of the text so far, and grows with the context. Stored as "
    "q8_0 it takes about half the room of f16, and loses very little."
)
EXPERTS = (
    "A mixture of experts uses only a few of its parts, the experts, for each token. They can "
    "stay in RAM, which lets a large model run well on a small graphics card."
)
MTP = (
    "MTP is multi-token prediction: the model drafts a few tokens ahead and checks them together. "
    "The share of drafts that it accepts decides how much faster that is."
)
VRAM = "VRAM is a graphics card's own memory. A model reads it several times as fast as RAM."
PROJECTOR = "A projector is a second file, which lets a model see images."
GGUF = (
    "GGUF is the file format of llama.cpp. The header at the start of a file describes the model, "
    "so Fitroom can plan for it without downloading the rest."
)
SPEED = "Tokens a second. People read about 5, and above 20 feels quick. ~ marks an estimate."
TRY_ON = (
    "Measure the real speed and memory use on this computer, without downloading the model. "
    "It fetches only about 10 MB."
)
GLOSSARY = {
    "Quant": QUANT,
    "Quality": QUALITY,
    "KL divergence": KL_DIVERGENCE,
    "tok/s": SPEED,
    "Context": CONTEXT,
    "KV cache": KV_CACHE,
    "Experts": EXPERTS,
    "MTP": MTP,
    "VRAM": VRAM,
    "Projector": PROJECTOR,
    "GGUF": GGUF,
}


def explain(text: str) -> str:
    """The meaning of each term that `text` uses, for its tooltip."""
    used = (term for term in GLOSSARY if re.search(rf"\b{term}s?\b", text, re.IGNORECASE))
    return "\n\n".join(GLOSSARY[term] for term in used)
