"""Each choice in one plain sentence."""

from collections.abc import Iterator

from fitroom.core import units
from fitroom.core.machine import gpu_names
from fitroom.core.options import Aim
from fitroom.core.plan import Plan, Verdict
from fitroom.planning.accountant import Accountant
from fitroom.planning.caches import kv_types
from fitroom.planning.devices import NO_GPU, is_worker, usable_gpus
from fitroom.planning.drafting import draft_gpu
from fitroom.planning.expert_cache import Splits, is_proven_on, is_ruled_out_by_placement
from fitroom.planning.inputs import UBATCH, PlanInputs, mtp_ubatch
from fitroom.planning.link import link_of
from fitroom.planning.loading import (
    READ_MODES,
    is_too_large_to_lock,
    page_lock_limit_mib,
    ram_left_mib,
)
from fitroom.planning.ram_use import RamUse
from fitroom.planning.search import DRAFT_TOKENS, PlanSearch
from fitroom.planning.sums import CPU
from fitroom.planning.supported import kv_obstacle, mtp_obstacle
from fitroom.planning.turn import Candidate, prompt_room_discount

_AS_MEASURED = "as it was measured here: nothing else is known to be clearly faster"
_LEAST_GAIN = 1.01
_WORTH_TELLING = 1.1  # A smaller gain in speed is called very little.


def reasons(search: PlanSearch, chosen: Candidate, plan: Plan, ram: RamUse) -> tuple[str, ...]:
    inputs = search.inputs
    return (
        _placement(inputs, chosen, plan),
        _mtp(search, chosen),
        *_expert_cache(search, chosen),
        *_other_speculation(inputs, chosen, plan),
        *_idle_gpus(inputs, chosen),
        _context(search, plan),
        _kv(search, chosen),
        _ubatch(search, chosen),
        *_mtp_ubatch(inputs, chosen),
        *_threads(inputs, chosen),
        _load_mode(inputs, chosen, ram),
        *_repack(inputs),
        *_variables(inputs),
        _prompt_cache(inputs, ram),
    )


def _placement(inputs: PlanInputs, chosen: Candidate, plan: Plan) -> str:
    layout = chosen.layout
    options = inputs.options
    if plan.options.engine_fit:
        return "The engine decides what goes where, with its own --fit."
    if not layout.gpus:
        return f"Everything runs on the processor, {_why_no_gpu(inputs, plan)}."
    where = gpu_names(layout.gpus, inputs.machine)
    if len(layout.gpus) > 1:
        by = "as your tensor split says" if options.tensor_split else "by the room that each has"
        where += f", divided {by}"
    if not layout.uses_ram:
        return f"The whole model is on {where}."
    asked = ["the tensors that you named"] if CPU in inputs.sums.overridden else []
    asked += ["the KV cache"] if options.kv_offload is False else []
    moved = [_in_ram(inputs, chosen, plan)] if layout.ram_layers or layout.experts_in_ram else []
    held = " and ".join(asked + moved)
    if chosen.settings.expert_cache:
        held += "" if options.n_cpu_moe is None else ", as asked"
        return f"RAM holds {held}, and {where} holds the rest and a cache of the most used ones."
    if moved and options.n_cpu_moe is None and not inputs.sums.ram_layers(options.gpu_layers):
        return f"RAM holds {held}, so that the rest fits on {where}."
    return f"RAM holds {held}, as asked; the rest is on {where}."


def _why_no_gpu(inputs: PlanInputs, plan: Plan) -> str:
    local = [gpu for gpu in inputs.machine.gpus if not is_worker(gpu)]
    usable = usable_gpus(inputs.machine, inputs.options)
    if inputs.options.gpu_layers == 0 or inputs.options.devices == (NO_GPU,):
        return "as asked"
    if not local and not usable:
        return "because there is no GPU"
    if not usable:
        return f"which is faster than {gpu_names(local, inputs.machine)}"
    if not plan.verdict.in_memory and any(gpu.unified for gpu in usable):
        return "because the GPU shares RAM, and the model does not fit in that"
    return f"because too little is free on {gpu_names(usable, inputs.machine)} to help"


def _in_ram(inputs: PlanInputs, chosen: Candidate, plan: Plan) -> str:
    moved_layers = plan.options.n_cpu_moe or 0
    every_expert = moved_layers >= inputs.sums.layers
    ram_layers = chosen.layout.ram_layers
    if ram_layers:
        layers = f"{ram_layers} of the {inputs.sums.layers} layers"
        return f"all the experts and {layers}" if every_expert else layers
    if every_expert:
        return "all the experts"
    if not moved_layers:
        return "some experts of one layer"
    is_partial = chosen.layout.experts_in_ram > inputs.sums.first_expert[moved_layers]
    part = " and part of one more" if is_partial else ""
    return f"the experts of {units.count(moved_layers, 'layer')}{part}"


def _idle_gpus(inputs: PlanInputs, chosen: Candidate) -> Iterator[str]:
    used = chosen.layout.gpus and chosen.ledger.devices
    idle = [gpu for gpu in inputs.machine.gpus if used and gpu not in used and not is_worker(gpu)]
    options = inputs.options
    asked = options.tensor_split or options.devices or options.split_mode == "none"
    cards = [gpu for gpu in idle if not gpu.unified]
    if cards:
        cause = "as asked" if asked else "which would add no speed"
        yield f"Nothing runs on {gpu_names(cards, inputs.machine)}, {cause}."
    integrated = [gpu for gpu in idle if gpu.unified]
    if integrated:
        names = gpu_names(integrated, inputs.machine)
        yield f"Nothing runs on {names}: an integrated GPU is slower than a card."


def _gain(faster_tps: float, slower_tps: float) -> str:
    return f"{faster_tps / slower_tps - 1:.0%}"


def _should_gain(choice: str, faster_tps: float, slower_tps: float) -> str:
    return f"{choice}, which should make answers about {_gain(faster_tps, slower_tps)} faster."


def _mtp(search: PlanSearch, chosen: Candidate) -> str:
    inputs = search.inputs
    drafts = chosen.settings.draft_tokens
    obstacle = mtp_obstacle(inputs)
    if obstacle:
        return f"MTP is off: {obstacle}."
    choice = f"MTP drafts {units.count(drafts, 'token')} ahead" if drafts else "MTP is off"
    if inputs.options.mtp is not None:
        return f"{choice}, as asked."
    other = search.evaluate(chosen.settings._replace(draft_tokens=0 if drafts else DRAFT_TOKENS))
    if chosen.seen and other.seen:
        both = _both_measured(chosen, other) if drafts else _both_measured(other, chosen)
        return f"{choice}: {both}."
    if drafts != search.best_by_estimates.settings.draft_tokens:
        return f"{choice}, {_AS_MEASURED}."
    if drafts:
        return _should_gain(choice, chosen.decode_tps, other.decode_tps)
    if other.ledger.verdict is Verdict.SPLIT and chosen.ledger.verdict is Verdict.GPU:
        return "MTP is off: the memory that it takes would push part of the model off the GPU."
    if not other.ledger.verdict.in_memory or search.cost(other).crowds_card:
        return "MTP is off: there is no memory to spare for it."
    return f"MTP is off: {_why_not_worth_it(search, chosen, other)}."


def _why_not_worth_it(search: PlanSearch, chosen: Candidate, other: Candidate) -> str:
    """Say what outweighs the faster answers of a candidate that lost, if it has them."""
    if other.decode_tps < chosen.decode_tps * _WORTH_TELLING:
        return "here it would gain very little speed, or lose some"
    gain = f"answers might be about {_gain(other.decode_tps, chosen.decode_tps)} faster with it"
    if chosen.prefill_tps > other.prefill_tps * _WORTH_TELLING:
        return (
            f"{gain}, but prompts would take {_gain(chosen.prefill_tps, other.prefill_tps)} longer"
        )
    left_mib = ram_left_mib(search.inputs, other.ledger)
    takes_ram = left_mib < ram_left_mib(search.inputs, chosen.ledger)
    if takes_ram and prompt_room_discount(search.inputs.options.aim, left_mib):
        return f"{gain}, but too little RAM would be left for earlier prompts"
    return f"{gain}, but that is no sure gain once the time to read prompts is counted"


def _expert_cache(search: PlanSearch, chosen: Candidate) -> Iterator[str]:
    layout = chosen.layout
    if layout.cache_mib:
        cause = _why_cache(search, chosen) if chosen.settings.expert_cache else ", as asked"
        yield f"The expert cache takes {units.memory(layout.cache_mib)}{cause}."
        share = chosen.decode.cache_cpu_share
        if share:
            asked = search.inputs.options.moe_cache_cpu_share is not None
            cause = "as asked" if asked else "which is quicker than sending them all to the card"
            yield f"The processor computes {share:.0%} of the cache's misses, {cause}."
    elif search.cache_cards and layout.gpus and layout.experts_in_ram:
        yield f"The expert cache is off: {_why_no_cache(search, chosen)}."
    elif layout.gpus and layout.experts_in_ram and is_ruled_out_by_placement(search.inputs):
        yield "The expert cache is off: it is not tried beside GPU layers or shares that you set."


def _why_cache(search: PlanSearch, chosen: Candidate) -> str:
    static = search.static(chosen.settings)
    if chosen.seen:
        return f": {_both_measured(chosen, static)}" if static.seen else f", {_AS_MEASURED}"
    gain = _gain(chosen.decode_tps, static.decode_tps)
    return f", which should make answers about {gain} faster once it has warmed up"


def _why_no_cache(search: PlanSearch, chosen: Candidate) -> str:
    inputs = search.inputs
    if inputs.sums.key in inputs.calibration.cache_refused:
        return "it failed or was slower with this model on this computer"
    cached = search.cached(chosen.settings)
    if not cached:
        freest = search.cache_cards[0]
        missing_mib = Splits(Accountant(inputs, chosen.settings), freest).missing_ram_mib()
        if missing_mib:
            missing = units.memory(missing_mib)
            return f"it keeps more experts in RAM, and the smallest needs {missing} more to be free"
        if inputs.options.load_mode in READ_MODES and inputs.machine.system == "windows":
            return "it has too little room on the card, or in the RAM that Windows can pin"
        return "the card has too little room for one, and a small one loses speed"
    if cached.seen:
        return _both_measured(cached, chosen) if chosen.seen else "it was measured to gain nothing"
    (gpu,) = cached.layout.gpus
    if not is_proven_on(gpu):
        return "only a measurement turns it on, on a card that does not use CUDA"
    if cached.decode_tps < chosen.decode_tps and not cached.decode.cache_cpu_share:
        generation, lanes = link_of(gpu)
        return f"its misses would travel too slowly over the card's PCIe {generation} x{lanes} link"
    return _why_not_worth_it(search, chosen, cached)


def _both_measured(with_it: Candidate, without: Candidate) -> str:
    speeds = [units.speed(each.as_measured().decode_tps) for each in (with_it, without)]
    return f"measured here, answers came at {speeds[0]} with it and {speeds[1]} without"


def _other_speculation(inputs: PlanInputs, chosen: Candidate, plan: Plan) -> Iterator[str]:
    for each in plan.speculation:
        if each.method.drafts_from != "head":
            gpu = draft_gpu(inputs, chosen.layout)
            where = f" on {gpu_names([gpu], inputs.machine) if gpu else 'the processor'}"
            yield (
                f"{each.method.title} guesses up to {units.count(each.tokens, 'token')} ahead"
                f"{where if each.file else ''}. Its gain depends on the text, and is not estimated."
            )


def _context(search: PlanSearch, plan: Plan) -> str:
    inputs = search.inputs
    size = f"The context is {units.tokens(plan.context)} tokens"
    if plan.slots > 1 and plan.options.kv_unified:
        pool = units.tokens(plan.options.kv_pool or plan.context)
        size += f", and {plan.slots} requests at once share one pool of {pool}"
    elif plan.slots > 1:
        size += f" for each of {plan.slots} requests at once"
    else:
        size += " for one request at a time"
    if inputs.options.context:
        return f"{size}."
    if plan.context < search.wanted_context():
        where = "on the GPU" if plan.verdict is Verdict.GPU else "in memory"
        return f"{size}, because a longer one would not fit {where}."
    if plan.context == inputs.shape.context_length:
        return f"{size}, the most that this model supports."
    return f"{size}, which suits {'an agent' if inputs.options.aim is Aim.AGENT else 'a chat'}."


def _kv(search: PlanSearch, chosen: Candidate) -> str:
    kv = chosen.settings.kv
    keys, values = kv_types(search.inputs.options, chosen.settings)
    if keys != values:
        return f"The KV cache has {keys} keys and {values} values."
    if search.inputs.options.kv:
        return f"The KV cache is {kv}, as asked."
    if kv != search.best_by_estimates.settings.kv:
        return f"The KV cache is {kv}, {_AS_MEASURED}."
    obstacle = kv_obstacle(search.inputs)
    if obstacle:
        return f"The KV cache keeps full precision (f16), because {obstacle}."
    if kv == "f16":
        return (
            "The KV cache keeps full precision (f16), because less would gain little or be slower."
        )
    full = search.evaluate(chosen.settings._replace(kv="f16"))
    fits = full.ledger.verdict.in_memory and not search.cost(full).crowds_card
    if not fits or full.ledger.verdict is not chosen.ledger.verdict:
        effect = "leaves room for the model"
    elif chosen.decode_tps < full.decode_tps * _LEAST_GAIN:
        effect = "leaves more memory for the rest"
    else:
        effect = f"makes answers about {_gain(chosen.decode_tps, full.decode_tps)} faster"
    return f"The KV cache is {kv}: half the size with almost no loss, which {effect}."


def _ubatch(search: PlanSearch, chosen: Candidate) -> str:
    start = f"Prompts are read {chosen.settings.ubatch:,} tokens at a time"
    if search.inputs.options.ubatch:
        return f"{start}, as asked."
    if chosen.settings.ubatch != search.best_by_estimates.settings.ubatch:
        return f"{start}, {_AS_MEASURED}."
    if chosen.settings.ubatch < UBATCH:
        return f"{start}, because the batch is no larger."
    if chosen.settings.ubatch == UBATCH:
        return f"{start}, which keeps the compute buffer small."
    small = search.turns.with_ubatch(chosen, UBATCH)
    gain = _gain(chosen.prefill_tps, small.prefill_tps)
    cause = "each expert gets more tokens at once"
    if chosen.layout.uses_ram:
        cause = "weights in RAM travel to the GPU less often"
    return f"{start}, about {gain} faster, because {cause}."


def _mtp_ubatch(inputs: PlanInputs, chosen: Candidate) -> Iterator[str]:
    ubatch = mtp_ubatch(inputs.options, chosen.settings)
    is_ours = chosen.settings.draft_tokens and not inputs.options.draft_ubatch
    if is_ours and ubatch < chosen.settings.ubatch:
        yield f"MTP reads them {ubatch} at a time, which leaves more room on the GPU."


def _threads(inputs: PlanInputs, chosen: Candidate) -> Iterator[str]:
    if chosen.layout.uses_ram:
        cause = "as asked" if inputs.options.threads else "one for each physical core"
        yield f"The processor runs {units.count(inputs.threads, 'thread')}, {cause}."


def _load_mode(inputs: PlanInputs, chosen: Candidate, ram: RamUse) -> str:
    if inputs.options.load_mode:
        return f"The load mode is {ram.load_mode}, as asked."
    if ram.load_mode == "none":
        return "The file is read and not mapped, so RAM holds only the weights that run from it."
    if inputs.calibration.pinning_fails and chosen.layout.gpus and chosen.layout.uses_ram:
        return "The file is mapped, because this computer has failed to pin that much RAM."
    if is_too_large_to_lock(inputs, chosen.layout, chosen.ledger):
        limit = units.memory(round(page_lock_limit_mib(inputs.machine)))
        return f"The file is mapped, because Windows may refuse to pin more than {limit} of RAM."
    if chosen.layout.uses_ram and not ram.roomy and inputs.options.repack is None:
        return "RAM is tight, so the file is mapped: its pages can be dropped instead of swapped."
    return "The file is mapped, which is the quickest way to load it."


def _repack(inputs: PlanInputs) -> Iterator[str]:
    if inputs.sums.key in inputs.calibration.repack_refused and inputs.options.repack is None:
        yield "The weights are not repacked, because that crashed this engine with this model."


def _variables(inputs: PlanInputs) -> Iterator[str]:
    if inputs.options.cuda_graph_opt:
        yield "The engine gets the variable GGML_CUDA_GRAPH_OPT=1, which its command does not show."


def _prompt_cache(inputs: PlanInputs, ram: RamUse) -> str:
    if inputs.options.cache_ram_mib is not None:
        return f"Earlier prompts may take up to {units.memory(ram.cache_mib)} more RAM, as asked."
    if not ram.cache_mib:
        return "Earlier prompts are not kept in RAM, because none is left for them."
    cause = "which is all that can be spared" if ram.capped else "so that they are not read again"
    return f"Earlier prompts may take up to {units.memory(ram.cache_mib)} more RAM, {cause}."
