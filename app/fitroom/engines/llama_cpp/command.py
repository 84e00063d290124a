"""Writes a plan as llama-server's command, in the spellings that this build offers.

On Windows llama.cpp opens a chat template by the system's code page, and builds from before June
2026 corrupt every argument that is not ASCII. So paths are given by their short (8.3) names, which
are ASCII, on drives that keep them.
"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from fitroom.core.engine import Capabilities
from fitroom.core.model import Model, ModelFile
from fitroom.core.options import OPTIONS, Option
from fitroom.core.server import Launch
from fitroom.engines.flags import Flag, group_flags, words_of
from fitroom.engines.interface import ServeOptions
from fitroom.engines.llama_cpp.companions import is_reranker
from fitroom.engines.llama_cpp.flag_kinds import each_once, spellings

_OLD_LOAD_FLAGS = {
    "none": ("--no-mmap",),
    "mlock": ("--no-mmap", "--mlock"),
    "mmap+mlock": ("--mlock",),
    "dio": ("--direct-io",),
}
# Workers come before the flags that name them, and overrides before the flags that add to them.
_FIRST = ("rpc", "override_tensor")
_ENGINE_DEFAULTS = {"n_cpu_moe": 0, "moe_cache_mib": 0, "repack": True}
_ENDS_FITTING = ("gpu_layers", "n_cpu_moe", "override_tensor", "tensor_split", "split_mode")
_TEMPLATE_FLAGS = {"--chat-template", "--chat-template-file", "--no-jinja"}


def model_arguments(launch: Launch, before: Iterable[Flag] = ()) -> tuple[str, ...]:
    """Return the arguments that load the model, each flag once. Raw flags replace ours."""
    advice = offered(_sampling(launch.model), launch.engine.capabilities)
    raw_flags = group_flags(launch.plan.options.raw_flags)
    return words_of(each_once((*before, *planned_flags(launch), *advice, *raw_flags)))


def planned_flags(launch: Launch) -> list[Flag]:
    """Return the flags that carry out the plan, without sampling or the user's raw flags."""
    capabilities = launch.engine.capabilities
    values = _engine_values(launch)
    flags = [Flag("--model", (_where(launch.model.files[0]),))]
    for key in dict.fromkeys((*_FIRST, *OPTIONS)):
        if values[key] not in (None, (), _ENGINE_DEFAULTS.get(key)):
            flags += offered(_spellings(OPTIONS[key], values[key]), capabilities)[:1]
    return flags + offered(_other_flags(launch), capabilities)


def offered(flags: Iterable[Flag], capabilities: Capabilities) -> list[Flag]:
    """Return those of the flags that this build accepts."""
    return [flag for flag in flags if capabilities.offers(flag.name)]


def _spellings(option: Option, value: Any) -> list[Flag]:
    if not option.type.flag_takes_value:
        return [Flag(name) for name in (option.flags if value else option.off_flags)]
    text = value if isinstance(value, str) else option.type.for_engine(value)
    return [Flag(name, (text,)) for name in option.flags]


def _where(file: ModelFile) -> str:
    return str(file.path or file.name)


def _engine_values(launch: Launch) -> dict[str, Any]:
    """Return the plan's options, changed where the engine's flag means something else."""
    model = launch.model
    plan = launch.plan
    options = launch.plan.options
    head = model.mtp_head if plan.mtp_draft else None
    total_context = plan.context if options.kv_unified else plan.context * plan.slots
    values = vars(options) | {
        "context": options.kv_pool or total_context,
        "kv_k": options.kv_k or options.kv,
        "kv_v": options.kv_v or options.kv,
        "projector": _where(model.projector) if plan.vision and model.projector else None,
        "draft_model": _where(head) if head else options.draft_model,
    }
    if options.flash_attention is None:
        values["flash_attention"] = "auto"
    if not options.tensor_split:
        values["split_mode"] = None
    if options.engine_fit:
        return values | dict.fromkeys(_ENDS_FITTING) | {"devices": launch.options.devices}
    return values | {"reserve_mib": None}


def _other_flags(launch: Launch) -> Iterator[Flag]:
    plan = launch.plan
    options = launch.plan.options
    if not launch.engine.capabilities.offers("--load-mode"):
        yield from map(Flag, _OLD_LOAD_FLAGS.get(options.load_mode or "", ()))
    shape = launch.shape
    if shape and shape.purpose == "embedding":
        yield Flag("--reranking" if is_reranker(shape) else "--embeddings")
    if options.kv_pool:
        yield Flag("--kv-unified-per-slot", (str(plan.context),))
    capabilities = launch.engine.capabilities
    # Builds before MTP have one length for every method, and no name for a draft model's.
    named = [s.method.name for s in plan.speculation if capabilities.mtp or not s.file]
    if named:
        yield Flag("--spec-type", (",".join(named),))
    for each in plan.speculation:  # builds differ in their defaults, so both are always given
        if each.method.length_flag:
            names = (each.method.length_flag, "--draft-max")
            yield from offered((Flag(n, (str(each.tokens),)) for n in names), capabilities)[:1]
        if each.method.drafts_from != "text":
            flags = (Flag(n, (f"{each.threshold:g}",)) for n in spellings("--spec-draft-p-min"))
            yield from offered(flags, capabilities)[:1]


def _sampling(model: Model) -> Iterator[Flag]:
    if model.sampling:
        _, advice = model.sampling[0]
        yield Flag("--temp", (f"{advice.temperature:g}",))
        yield Flag("--top-p", (f"{advice.top_p:g}",))
        yield Flag("--top-k", (str(advice.top_k),))
        yield Flag("--min-p", (f"{advice.min_p:g}",))
        yield Flag("--presence-penalty", (f"{advice.presence_penalty:g}",))


def server_command(launch: Launch, serving: ServeOptions, template: Path | None) -> tuple[str, ...]:
    """Return the whole command. The API key is not in it, but goes in the environment."""
    capabilities = launch.engine.capabilities
    raw_flags = {flag.key for flag in group_flags(launch.plan.options.raw_flags)}
    ours = [
        Flag("--host", (str(serving.host),)),
        Flag("--port", (str(serving.port),)),
        Flag("--alias", (str(serving.alias),)),
        Flag("--log-prefix"),
        Flag("--log-timestamps"),
    ]
    if capabilities.mtp:
        # Builds since MTP log their buffers at level 4. Before it, that level logs prompts.
        ours.append(Flag("--log-verbosity", ("4",)))
    if serving.prompts:
        ours.append(Flag("--slot-save-path", (str(serving.prompts.path),)))
    if template and _TEMPLATE_FLAGS.isdisjoint(raw_flags):
        ours.append(Flag("--chat-template-file", (str(template),)))
    before = (*offered(ours, capabilities), *group_flags(serving.extra_flags))
    return (*launch.engine.server, *model_arguments(launch, before))


def planned_variables(launch: Launch) -> dict[str, str]:
    """Return the environment variables for those of the plan's options that have no flag."""
    graph_opt = launch.plan.options.cuda_graph_opt
    return {} if graph_opt is None else {"GGML_CUDA_GRAPH_OPT": str(int(graph_opt))}


def with_openable_paths(argv: Sequence[str]) -> list[str]:
    """Return the command with, on Windows, short folder names in paths that are not ASCII."""
    return [*argv[:1], *map(_openable, argv[1:])]


def can_open(path: Path) -> bool:
    """Return whether the engine can be given this path in a form that it can open."""
    return sys.platform != "win32" or _openable(str(path)).isascii()


def _openable(word: str) -> str:
    if sys.platform == "win32" and not word.isascii() and Path(word).is_absolute():
        import ctypes

        path = Path(word)
        # The file keeps its own name, by which the engine finds the later parts of a model.
        short = ctypes.create_unicode_buffer(32_768)
        if ctypes.windll.kernel32.GetShortPathNameW(str(path.parent), short, len(short)):
            return str(Path(short.value, path.name))
    return word
