"""The decode model's constants. `python -m tests.benchmarks.speed_fit` prints FITTED."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Constants:
    cuda_efficiency: float  # of the rated bandwidth, when reading weights
    other_efficiency: float
    ram_efficiency: float
    kv_efficiency: float  # of that again, when reading the KV cache
    layer_us: float  # launching one layer's kernels on a GPU
    metal_layer_us: float
    expert_layer_factor: float  # a mixture's layer has more of them
    old_build_factor: float  # so has every layer in a build from before MTP
    handover_us: float  # from the GPU to the processor and back, for one layer's experts
    cuda_weight_flops: float  # rated operations that go by for each weight unpacked and used
    other_weight_flops: float
    gpu_verify_share: float  # of that again, for each drafted token that is checked with it
    metal_verify_share: float
    cpu_verify_share: float


FITTED = Constants(
    cuda_efficiency=0.901,
    other_efficiency=0.848,
    ram_efficiency=0.596,
    kv_efficiency=0.564,
    layer_us=51.8,
    metal_layer_us=134,
    expert_layer_factor=1.7,
    old_build_factor=1.49,
    handover_us=101,
    cuda_weight_flops=17.7,
    other_weight_flops=24.2,
    gpu_verify_share=0.423,
    metal_verify_share=0.714,
    cpu_verify_share=0.393,
)
