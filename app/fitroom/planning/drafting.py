"""The speculation that a set of options comes to, and where a draft model runs."""

from dataclasses import replace

from fitroom.core.machine import Gpu
from fitroom.core.options import LaunchOptions
from fitroom.core.speculation import LENGTH_OPTIONS, METHODS, MTP, Speculation
from fitroom.planning.devices import is_worker
from fitroom.planning.inputs import BufferSettings, Layout, PlanInputs, processor_only
from fitroom.planning.sums import sums_of

DFLASH = "dflash"  # its architecture


def speculation_of(options: LaunchOptions) -> tuple[Speculation, ...]:
    """In the order in which the engine asks them for a draft."""
    names = {*options.speculation, MTP if options.mtp else None}
    return tuple(
        Speculation(
            method,
            getattr(options, LENGTH_OPTIONS[method.drafts_from]) or method.usual_tokens,
            threshold=0.0 if method.drafts_from == "text" else options.mtp_p_min or 0.0,
            file=options.draft_model if method.drafts_from == "file" else None,
        )
        for method in METHODS.values()
        if method.name in names
    )


def draft_gpu(inputs: PlanInputs, layout: Layout) -> Gpu | None:
    """A draft model runs on one GPU: the one that is named, or else the model's last."""
    options = inputs.options
    if not options.draft_model or options.draft_gpu_layers == 0:
        return None
    if options.draft_devices:
        return next((gpu for gpu in inputs.machine.gpus if gpu.id in options.draft_devices), None)
    return next((gpu for gpu in reversed(layout.gpus) if not is_worker(gpu)), None)


def draft_launch(
    inputs: PlanInputs, settings: BufferSettings, gpu: Gpu | None
) -> tuple[PlanInputs, BufferSettings, Layout]:
    """The draft model as a launch of its own, with the same context and slots."""
    options = inputs.options
    shape = inputs.shape.draft
    assert shape is not None
    own = LaunchOptions(
        kv_k=options.draft_kv_k,
        kv_v=options.draft_kv_v,
        kv_unified=options.kv_unified,
        kv_pool=options.kv_pool,
        kv_offload=options.kv_offload,
        swa_full=options.swa_full,
        flash_attention=options.flash_attention,
    )
    sums = sums_of(shape)
    draft = replace(inputs, shape=shape, sums=sums, options=own)
    ubatch = options.draft_ubatch or settings.ubatch
    settings = BufferSettings(settings.context, settings.slots, "f16", ubatch, draft_tokens=0)
    if gpu is None:
        return draft, settings, processor_only(sums)
    ram_layers = sums.ram_layers(options.draft_gpu_layers)
    moved = sums.first_expert[min(max(options.draft_n_cpu_moe or 0, ram_layers), sums.layers)]
    return draft, settings, Layout((gpu,), (ram_layers, sums.layers), moved)
