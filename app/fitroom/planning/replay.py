"""Sets what the engine did with a plan beside what we would have said."""

from dataclasses import replace

from fitroom.domain.calibration import Correction, Observation
from fitroom.domain.engine import Capabilities
from fitroom.domain.machine import Machine
from fitroom.domain.measurement import Measurement
from fitroom.domain.options import LaunchOptions, without
from fitroom.domain.plan import Plan
from fitroom.domain.shape import Shape
from fitroom.domain.units import MIB
from fitroom.planning.accountant import Accountant
from fitroom.planning.decode import decode_time
from fitroom.planning.inputs import (
    BufferSettings,
    Layout,
    Placement,
    PlanInputs,
    is_recent,
)
from fitroom.planning.learning import settings_key
from fitroom.planning.ledger import DRIVER, SCRATCH
from fitroom.planning.planner import inputs_for
from fitroom.planning.prefill import prefill_seconds

_NOISE_MIB = 48  # a smaller difference is not worth showing the user two figures
_UNKNOWN_TO_THE_TOOL = ("vision", "mtp", "speculation", "draft_model", "kv_unified", "kv_pool")


def placement_of(plan: Plan) -> Placement:
    assert isinstance(plan.detail, Placement)
    return plan.detail


def observe(
    machine: Machine,
    shape: Shape,
    options: LaunchOptions,
    capabilities: Capabilities,
    plan: Plan,
    measurement: Measurement,
) -> Observation | None:
    """None where the measurement says nothing about the speed model."""
    inputs, _ = inputs_for(machine, shape, replace(options, depth=measurement.depth), capabilities)
    settings, layout = placement_of(plan)
    if not 0 < measurement.decode_tps < float("inf"):
        return None
    paged_mib = plan.missing_mib if plan.short_of == "RAM" else 0
    decode = decode_time(inputs, settings, layout, paged_mib)
    return Observation(
        model_key=inputs.sums.key,
        settings_key=settings_key(inputs, settings, layout),
        read_bytes=inputs.sums.read_bytes,
        processor_share=decode.processor_share,
        mtp=plan.mtp_draft > 0,
        decode_tps=measurement.decode_tps,
        expected_decode_tps=1 / decode.seconds,
        prefill_tps=measurement.prefill_tps,
        expected_prefill_tps=1
        / prefill_seconds(inputs, settings, layout, inputs.options.depth, paged_mib),
        decode_tps_range=measurement.decode_tps_range,
        set_by_user=inputs.set_by_user,
    )


def corrections(
    machine: Machine,
    shape: Shape,
    options: LaunchOptions,
    capabilities: Capabilities,
    plan: Plan,
    counted_mib: dict[str, int],
) -> tuple[Correction, ...]:
    """How far llama-fit-params is from our sums for the same thing.

    That tool leaves out speculation, the projector and a shared KV cache, so we count without them,
    and carry over only the difference. It also keeps logits for a whole micro-batch, which a recent
    server does not.
    """
    inputs, _ = inputs_for(machine, shape, options, capabilities)
    inputs = replace(inputs, options=without(inputs.options, _UNKNOWN_TO_THE_TOOL))
    settings, layout = placement_of(plan)
    settings = settings._replace(draft_tokens=0)
    if plan.options.kv_unified:
        settings = settings._replace(context=(plan.options.kv_pool or plan.context) // plan.slots)
    least = _buffers_mib(inputs, settings._replace(outputs=settings.ubatch), layout)
    if not least:  # only a draft model is on a GPU
        return ()
    most = least.copy()
    if is_recent(capabilities):  # how far those logits share room with the rest is not our concern
        logits_mib = 4 * settings.ubatch * shape.vocab_size // MIB
        most[-1] = max(least[-1], _buffers_mib(inputs, settings, layout)[-1] + logits_mib)
    found = []
    for gpu, low, high in zip(layout.gpus, least, most, strict=True):
        counted = counted_mib.get(gpu.id, low)
        if abs(difference := counted - min(max(counted, low), high)) > _NOISE_MIB:
            found.append(Correction(inputs.sums.key, plan.context, gpu.id, difference))
    return tuple(found)


def _buffers_mib(inputs: PlanInputs, settings: BufferSettings, layout: Layout) -> list[int]:
    gpus = Accountant(inputs, settings).ledger(layout).gpus
    return [round((sum(parts.values()) - parts[DRIVER] - parts[SCRATCH]) / MIB) for parts in gpus]
