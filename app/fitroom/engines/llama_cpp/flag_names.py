"""Flags under their other names: as environment variables, and as the keys of a presets file."""

from contextlib import suppress

from fitroom.core.option_types import Switch
from fitroom.engines.flags import Flag
from fitroom.engines.llama_cpp.flag_kinds import long_spellings, value_kinds

# The variables that are not LLAMA_ARG_ or LLAMA_ and then a long spelling of their flag.
_IRREGULAR = {
    "LLAMA_ARG_BATCH": "--batch-size",
    "LLAMA_ARG_UBATCH": "--ubatch-size",
    "LLAMA_ARG_DIO": "--direct-io",
    "LLAMA_ARG_N_PARALLEL": "--parallel",
    "LLAMA_ARG_ROPE_SCALING_TYPE": "--rope-scaling",
    "LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_K": "--spec-draft-type-k",
    "LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_V": "--spec-draft-type-v",
    "LLAMA_ARG_SPEC_DRAFT_HF_REPO": "--spec-draft-hf",
    "LLAMA_ARG_HFD_REPO": "--spec-draft-hf",
    "LLAMA_ARG_CHECKPOINT_MIN_SPACING_NT": "--checkpoint-min-step",
    "LLAMA_ARG_CHECKPOINT_EVERY_NT": "--checkpoint-every-n-tokens",
    "LLAMA_ARG_STATIC_PATH": "--path",
    "LLAMA_ARG_ENDPOINT_METRICS": "--metrics",
    "LLAMA_ARG_ENDPOINT_PROPS": "--props",
    "LLAMA_ARG_ENDPOINT_SLOTS": "--slots",
    "LLAMA_ARG_THINK": "--reasoning-format",
    "LLAMA_ARG_THINK_BUDGET": "--reasoning-budget",
    "LLAMA_ARG_THINK_BUDGET_MESSAGE": "--reasoning-budget-message",
    "MTMD_BACKEND_DEVICE": "--mmproj-device",
    "HF_TOKEN": "--hf-token",
}


def flag_of_variable(variable: str) -> str | None:
    """Return the flag that an environment variable stands for, if any."""
    variable = variable.upper()  # as on Windows
    if variable in _IRREGULAR or not variable.startswith("LLAMA_"):
        return _IRREGULAR.get(variable)
    name = "--" + variable.removeprefix("LLAMA_").removeprefix("ARG_").lower().replace("_", "-")
    return None if value_kinds(name) is None else name


def flag_of_key(key: str) -> str | None:
    """Return the flag for a key, which is a variable's name or a flag with any number of dashes."""
    bare = key.lstrip("-").replace("_", "-")
    names = (f"-{bare}", f"--{bare}", f"-{bare.lower()}", f"--{bare.lower()}")
    return flag_of_variable(key) or next((n for n in names if value_kinds(n) is not None), None)


def flags_for(name: str, value: str) -> list[Flag]:
    """Return the flags that set `name` to `value`.

    A switch takes true or false here. False gives its opposite flag, if it has one.
    """
    if value_kinds(name) == ():
        with suppress(KeyError):
            if Switch().parse(value or "true"):
                return [Flag(name)]
            negative = name in ("-nkvo", "-nr", "-nocb", "-ndio") or name.startswith("-no-")
            return [Flag(other) for other in long_spellings(name, opposite=not negative)[:1]]
    return [Flag(name, (value,))]
