"""The speed model's constants. `python -m tests.benchmarks.speed_fit` prints FITTED."""

from dataclasses import dataclass

# Raise it when estimates change so much that measurements stored beside older ones mislead.
SPEED_MODEL = 2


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
    kv_unpack_flops: float  # the same for each value of a quantised KV cache, under CUDA
    link_efficiency: float  # of PCIe's rated speed
    copy_efficiency: float  # of RAM's rated bandwidth, for uploads from RAM that is not pinned
    hit_exponent: float  # the expert cache's hit rate is its share of the experts to this power
    cpu_share_lag: float  # how much that exponent grows when the processor takes every miss
    experts_in_use: float  # the share that a long prompt needs at all
    tile_tokens: float  # idle places in an expert's last tile of a micro-batch
    activation_passes: float  # over a mixture's widest activations, in each layer
    without_matrix_units: float  # what is left of a GPU's speed at prompts


FITTED = Constants(
    cuda_efficiency=0.9,
    other_efficiency=0.842,
    ram_efficiency=0.621,
    kv_efficiency=0.665,
    layer_us=48.4,
    metal_layer_us=141,
    expert_layer_factor=1.62,
    old_build_factor=1.63,
    handover_us=110,
    cuda_weight_flops=18.6,
    other_weight_flops=25.2,
    gpu_verify_share=0.364,
    metal_verify_share=0.748,
    cpu_verify_share=0.385,
    kv_unpack_flops=28.6,
    link_efficiency=0.808,
    copy_efficiency=0.217,
    hit_exponent=0.156,
    cpu_share_lag=1.29,
    experts_in_use=0.867,
    tile_tokens=51.7,
    activation_passes=11.5,
    without_matrix_units=0.385,
)
