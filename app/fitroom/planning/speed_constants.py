"""The decode model's constants. `python -m tests.benchmarks.speed_fit` prints FITTED."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Constants:
    gpu_efficiency: float  # of the rated bandwidth, when reading weights
    ram_efficiency: float
    kv_efficiency: float  # of that again, when reading the KV cache
    cuda_layer_us: float  # launching one layer's kernels
    other_layer_us: float
    expert_layer_factor: float  # a mixture's layer has more of them
    handover_us: float  # from the GPU to the processor and back, for a layer's experts
    # Arithmetic, as the bytes that could be read in the same time. First, unpacking one weight:
    gpu_unpack_bytes: float
    metal_unpack_bytes: float
    # then multiplying it with one more token, to verify a draft:
    gpu_verify_bytes: float
    metal_verify_bytes: float
    cpu_verify_bytes: float


FITTED = Constants(
    gpu_efficiency=0.92,
    ram_efficiency=0.6,
    kv_efficiency=0.55,
    cuda_layer_us=60,
    other_layer_us=100,
    expert_layer_factor=1.4,
    handover_us=150,
    gpu_unpack_bytes=0.05,
    metal_unpack_bytes=0.3,
    gpu_verify_bytes=0.08,
    metal_verify_bytes=0.5,
    cpu_verify_bytes=0.5,
)
