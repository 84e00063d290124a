"""Stand-ins' shapes without their files, and machines to plan them on."""

import functools
from dataclasses import replace

from fitroom.core.engine import Capabilities
from fitroom.core.machine import Cpu, Gpu, Machine
from fitroom.core.shape import Layer, Shape, Tensor
from tests.rig import standin

PROJECTOR_BYTES = 899_283_584  # Qwen3.6's
GEOMETRIES = standin.SHAPES | {"4b": standin.Shape(32, 2560, 16, 4, 32, 16, 9216)}
_OLD_FLAGS = frozenset(
    [
        "--fit",
        "--fit-target",
        "--device",
        "--n-gpu-layers",
        "--n-cpu-moe",
        "--override-tensor",
        "--no-mmap",
        "--mlock",
        "--ctx-size",
        "--parallel",
        "--spec-type",
        "--spec-draft-n-max",
        "--spec-draft-p-min",
        "--mmproj",
    ]
)
LIKE_B9222 = Capabilities(expert_cache=False, rpc=False, vectorised=False, flags=_OLD_FLAGS)
LIKE_B8646 = replace(LIKE_B9222, mtp=False)


@functools.cache
def shape(name, gb=None, mtp=True, **changes):
    """What the header of `standin.py --shape NAME --gb GB` says."""
    s = changes.pop("geometry", None) or GEOMETRIES[name]
    usual = standin.Quant.Q8_0, standin.Quant.Q4_K
    rows = standin.sized(s, mtp, gb) if gb else standin.tensors(s, mtp, *usual)
    values, inner = s.kv_heads * standin.HEAD, standin.STATE * s.value_heads
    convolved = (standin.CONV - 1) * (2 * standin.STATE * s.key_heads + inner)
    attends = Layer(values, values)
    recurs = Layer(state_bytes=4 * (convolved + standin.STATE * inner))
    every = standin.ATTENTION_EVERY
    plain = Shape(
        architecture="qwen35moe" if s.experts else "qwen35",
        name=name,
        tensors=tuple(Tensor(row[0], row[1], row[2].name, standin.size(row)) for row in rows),
        layers=tuple(recurs if (n + 1) % every else attends for n in range(s.layers)),
        mtp_layers=(attends,) * mtp,
        context_length=262_144,
        embedding_length=s.embd,
        head_count=s.heads,
        head_length=standin.HEAD,
        vocab_size=s.vocab,
        expert_count=s.experts,
        experts_used=s.experts_used,
        projector_bytes=PROJECTOR_BYTES,
    )
    return replace(plain, **changes)


def card(vram_mib=12288, gbps=360, taken_mib=600, name="RTX 3060", backend="cuda", **more):
    return Gpu(name, backend, vram_mib, max(vram_mib - taken_mib, 0), gbps, **more)


def machine(*gpus, ram_gib=48, taken_gib=4, **more):
    ram_mib = round(ram_gib * 1024)
    free_mib = max(ram_mib - round(taken_gib * 1024), 0)
    return replace(Machine(Cpu("Core i5-12400F", 6), ram_mib, free_mib, 51.2, gpus), **more)


def usual_pc(free_mib=20_000):
    """Windows, an RTX 3060 on PCIe 4 x16 and 32 GiB, of which a browser and the rest hold 12."""
    pc = machine(card(pcie_generation=4, pcie_width=16), ram_gib=32, system="windows")
    return replace(pc, ram_free_mib=free_mib)


def mac(ram_gib, gbps=400):
    chip = card(round(ram_gib * 768), gbps, 0, "Apple M1 Max", "metal", unified=True)
    return machine(chip, ram_gib=ram_gib, ram_gbps=gbps, system="macos")
