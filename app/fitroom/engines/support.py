"""Which of the user's wishes each kind of engine can grant. llama.cpp takes them all."""

from dataclasses import replace

from fitroom.domain.engine import Kind
from fitroom.domain.options import LaunchOptions

TITLES = {
    Kind.LLAMA_CPP: "llama.cpp",
    Kind.OLLAMA: "Ollama",
    Kind.VLLM: "vLLM",
    Kind.REMOTE: "A remote server",
}
_CONTROLS = {
    "slots": "the number of slots",
    "kv": "the KV cache type",
    "mtp": "MTP",
    "mtp_p_min": "the MTP threshold",
    "n_cpu_moe": "experts in RAM",
    "gpu_layers": "GPU layers",
    "tensor_split": "the split between cards",
    "split_mode": "the split mode",
    "moe_cache_mib": "the expert cache",
    "ubatch": "the batch size",
    "threads": "threads",
    "load_mode": "the load mode",
    "rpc": "workers",
    "raw_flags": "raw flags",
}
_GRANTED = {
    Kind.LLAMA_CPP: set(_CONTROLS),
    Kind.OLLAMA: {"mtp", "gpu_layers", "ubatch", "threads"},
    Kind.VLLM: {"slots", "kv", "mtp", "raw_flags"},
    Kind.REMOTE: set(),
}


def why_lacking(kind: Kind, option: str) -> str | None:
    """A sentence for a control that this engine lacks. `wish` is a field of Wishes."""
    if option in _CONTROLS and option not in _GRANTED[kind]:
        return f"{TITLES[kind]} gives Fitroom no control of {_CONTROLS[option]}"
    return None


def granted(kind: Kind, options: LaunchOptions) -> tuple[LaunchOptions, tuple[str, ...]]:
    """The wishes without those that cannot be granted, and a warning for each of these."""
    blank, warnings = LaunchOptions(), []
    for option in _CONTROLS:
        if (why := why_lacking(kind, option)) and getattr(options, option) != getattr(
            blank, option
        ):
            warnings.append(f"{why}, so that setting was dropped.")
            options = replace(options, **{option: getattr(blank, option)})
    return options, tuple(warnings)
