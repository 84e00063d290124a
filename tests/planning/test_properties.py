import math
import os
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from fitroom.core.engine import Capabilities
from fitroom.core.machine import Cpu, Gpu, Machine
from fitroom.core.options import KV_TYPES, Aim, LaunchOptions
from fitroom.core.plan import Verdict
from fitroom.core.shape import Layer, Shape, Tensor
from fitroom.planning.planner import inputs_for, plan
from tests.rig.planning import LIKE_B8646, LIKE_B9222, shape

MANY = settings(
    max_examples=int(os.environ.get("PLANNER_EXAMPLES", "150"))
)  # more for a deep search
HEADERS = [shape("35b-a3b", 12.6), shape("35b-a3b", 22.66), shape("27b", 17.1), shape("mid")]
shapes = st.sampled_from([*HEADERS, replace(shape("9b", 5.7, mtp=False), draft=shape("9b", 4.2))])
engines = st.sampled_from([Capabilities(), LIKE_B9222, LIKE_B8646])
mib = st.integers(0, 400).map(lambda n: n * n // 3)


@st.composite
def gpus(draw):
    backend = draw(st.sampled_from(["cuda", "vulkan", "rocm", "metal"]))
    gbps, free_mib = draw(st.none() | st.floats(50, 2000)), draw(mib)
    return Gpu("GPU", backend, free_mib + 600, free_mib, gbps, unified=backend == "metal")


machines = st.builds(
    Machine,
    cpu=st.builds(Cpu, st.just("CPU"), st.integers(1, 32)),
    ram_mib=st.just(65_536),
    ram_free_mib=mib,
    ram_gbps=st.none() | st.floats(5, 400),
    gpus=st.lists(gpus(), max_size=4).map(tuple),
    system=st.sampled_from(["linux", "windows"]),
)
OPEN = {
    "context": st.none() | st.integers(1, 300_000),
    "slots": st.none() | st.integers(1, 8),
    "vision": st.booleans(),
    "kv": st.none() | st.sampled_from(KV_TYPES),
    "mtp": st.none() | st.integers(0, 6),
    "ubatch": st.none() | st.sampled_from([32, 256, 4096]),
    "reserve_mib": st.none() | st.integers(0, 3000),
    "depth": st.sampled_from([0, 50_000]),
}
NAMED_GPUS = st.lists(st.sampled_from(["CUDA0", "CUDA1", "MTL0", "none"]), max_size=2).map(tuple)
OVERRIDES = ("exps=CPU", ".=CPU", r"blk\.1=CUDA1", "token_embd=CUDA0", "output=CPU")
SWITCHES = ("kv_unified", "kv_offload", "swa_full", "flash_attention", "engine_fit", "repack")
automatic = st.builds(LaunchOptions, aim=st.sampled_from(Aim), **OPEN)
anything = st.builds(
    LaunchOptions,
    aim=st.sampled_from(Aim),
    n_cpu_moe=st.none() | st.integers(0, 99),
    gpu_layers=st.none() | st.integers(0, 99),
    tensor_split=st.none() | st.lists(st.floats(0, 9), max_size=5).map(tuple),
    split_mode=st.sampled_from([None, "none", "layer", "row", "tensor"]),
    moe_cache_mib=st.none() | st.integers(0, 9000),
    load_mode=st.sampled_from([None, "mmap", "none", "mlock"]),
    devices=NAMED_GPUS,
    main_gpu=st.none() | st.integers(0, 3),
    override_tensor=st.lists(st.sampled_from(OVERRIDES), max_size=2).map(tuple),
    n_cpu_ffn=st.none() | st.integers(0, 99),
    kv_v=st.none() | st.sampled_from(KV_TYPES),
    kv_pool=st.none() | st.integers(1, 300_000),
    batch=st.none() | st.integers(1, 4096),
    speculation=st.sampled_from([(), ("ngram-mod",), ("draft-eagle3",)]),
    draft_model=st.sampled_from([None, "draft.gguf"]),
    draft_devices=NAMED_GPUS,
    draft_gpu_layers=st.none() | st.integers(0, 99),
    **dict.fromkeys(SWITCHES, st.none() | st.booleans()),
    **OPEN,
)


@MANY
@given(machines, shapes, automatic, engines)
def test_an_automatic_plan_never_exceeds_a_device(machine, model, options, engine):
    planned = plan(machine, model, options, engine)
    by_id = {gpu.id: gpu for gpu in inputs_for(machine, model, options)[0].machine.gpus}
    for device in planned.devices:
        assert device.used_mib <= by_id[device.id].free_mib - planned.options.reserve_mib
    shared_mib = sum(device.used_mib for device in planned.devices if by_id[device.id].unified)
    assert planned.verdict.in_memory == (planned.ram_used_mib + shared_mib <= machine.ram_free_mib)
    assert planned.options.cache_ram_mib <= max(
        machine.ram_free_mib - planned.ram_used_mib - shared_mib, 0
    )


@MANY
@given(machines, shapes, automatic, engines, mib, st.lists(mib, min_size=4, max_size=4))
def test_more_memory_never_makes_a_shortage_worse(machine, model, options, engine, ram, vram):
    grown = (replace(g, free_mib=g.free_mib + n) for g, n in zip(machine.gpus, vram, strict=False))
    larger = replace(machine, ram_free_mib=machine.ram_free_mib + ram, gpus=tuple(grown))
    before, after = plan(machine, model, options, engine), plan(larger, model, options, engine)
    if after.context > before.context:  # an agent spends the memory on context first
        assert after.verdict.in_memory or not before.verdict.in_memory
        after = plan(larger, model, replace(options, context=before.context), engine)
    # In memory the faster plan wins, even if it moves a few weights off the GPU to make room.
    assert after.verdict.in_memory or after.verdict.rank <= before.verdict.rank


@MANY
@given(machines, shapes, anything, engines)
def test_the_parts_of_any_plan_add_up(machine, model, options, engine):
    planned = plan(machine, model, options, engine)
    assert planned.ram_used_mib == sum(dict(planned.ram_parts_mib).values())
    for device in planned.devices:
        assert sum(dict(device.parts_mib).values()) == device.used_mib
    assert_finite(planned)


small = st.integers(0, 3)
NAMES = ["token_embd.weight", "blk.0.ffn_up_exps.weight", "blk.1.ffn_down.weight", "blk.9.x", "y"]
layers = st.builds(Layer, small, small, st.none() | small, small)
odd_shapes = st.builds(
    Shape,
    architecture=st.just("odd"),
    name=st.just(""),
    tensors=st.lists(
        st.builds(Tensor, st.sampled_from(NAMES), st.lists(small).map(tuple), st.just("F32"), mib)
    ).map(tuple),
    layers=st.lists(layers, min_size=1, max_size=3).map(tuple),
    mtp_layers=st.lists(layers, max_size=2).map(tuple),
    **dict.fromkeys(("context_length", "embedding_length", "head_count", "head_length"), small),
    **dict.fromkeys(("vocab_size", "expert_count", "experts_used"), small),
    modelled=st.booleans(),
)


@MANY
@given(machines, odd_shapes, anything)
def test_a_header_full_of_zeros_still_gives_finite_figures(machine, model, options):
    assert_finite(plan(machine, model, options))


def assert_finite(planned):
    if planned.decode_tps is None:
        assert planned.verdict in (Verdict.NO, Verdict.DISK)
        return
    low, high = planned.decode_tps_range
    assert 0 < low <= planned.decode_tps <= high < math.inf
    assert 0 < planned.prefill_tps < math.inf
    assert all(sentence.endswith(".") for sentence in planned.reasons + planned.warnings)
