"""Plans a launch on Ollama, with the figures that llama.cpp would have on the same settings."""

from dataclasses import dataclass, replace

from fitroom.core import units
from fitroom.core.options import LaunchOptions
from fitroom.core.plan import Plan, Verdict
from fitroom.core.server import PlanContext
from fitroom.core.shape import Shape
from fitroom.net.http import leaves_computer
from fitroom.planning import planner

_CONTEXT = 32_768
_UBATCH = 512  # Ollama's own


@dataclass(frozen=True)
class OllamaFacts:
    sees_images: bool


@dataclass(frozen=True)
class OllamaDetail:
    gpu_layers: int | None  # None leaves the placement to Ollama


def plan_ollama(context: PlanContext) -> Plan:
    facts = context.facts
    options = context.options
    url = context.engine.url
    assert isinstance(facts, OllamaFacts)
    elsewhere = leaves_computer(url) if url else None
    if context.shape is None or elsewhere:
        plan = _plan_without_figures(options, context.shape, elsewhere)
    else:
        plan = _plan_as_llama_cpp(context, context.shape)
    if options.vision and not facts.sees_images:
        warning = "Images are off: Ollama has no projector for this model."
        plan = replace(plan, warnings=(*plan.warnings, warning))
    return replace(plan, options=replace(plan.options, vision=facts.sees_images))


def _plan_without_figures(
    options: LaunchOptions, shape: Shape | None, elsewhere: str | None
) -> Plan:
    longest = shape.context_length if shape else None
    context = min(filter(None, (options.context or _CONTEXT, longest)))
    return Plan(
        verdict=Verdict.REMOTE,
        options=replace(options, context=context, kv="f16", mtp=None),
        reasons=(
            "Fitroom cannot see the memory that this will take, so Ollama places the layers.",
        ),
        warnings=(elsewhere,) if elsewhere else (),
        detail=OllamaDetail(options.gpu_layers),
    )


def _plan_as_llama_cpp(context: PlanContext, shape: Shape) -> Plan:
    asked = context.options
    machine = context.machine
    # The KV cache type belongs to the daemon.
    fixed = replace(asked, kv="f16", ubatch=asked.ubatch or _UBATCH, vision=False, moe_cache_mib=0)
    plan = planner.plan(machine, shape, fixed, context.engine.capabilities)
    # Giving Ollama a number of layers switches off its own placement, which can keep just the
    # experts in RAM. And where we know of no GPU, Ollama may know of one.
    splits_experts = shape.expert_count and plan.verdict is not Verdict.GPU
    left_to_ollama = asked.gpu_layers is None and (splits_experts or not machine.gpus)
    layers = min(plan.options.gpu_layers or 0, len(shape.layers))
    given = f"Ollama is given {units.tokens(plan.context)} tokens of context"
    if not plan.devices:
        reasons = [f"{given} and no GPU."]
    elif left_to_ollama:
        reasons = [
            f"{given}, and divides the model between the GPU and RAM by itself.",
            "llama.cpp may be faster with this model; Compare, on the Tune page, measures both.",
        ]
    else:
        reasons = [f"{given} and {layers} of {len(shape.layers)} layers on the GPU."]
    return replace(
        plan,
        reasons=(*reasons, "The figures are those of llama.cpp with the same settings."),
        detail=OllamaDetail(None if left_to_ollama else plan.options.gpu_layers),
    )
