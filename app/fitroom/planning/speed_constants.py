"""The speed model's constants. `python -m tests.benchmarks.speed_fit` prints FITTED."""

from dataclasses import dataclass

# Raise it when estimates change so much that measurements stored beside older ones mislead.
SPEED_MODEL = 2


@dataclass(frozen=True)
class Constants:
    cuda_efficiency: float  # of the rated bandwidth, when reading weights
    other_efficiency: float
    ram_efficiency: float
    laptop_factor: float  # what a processor keeps up while it shares its cooling with a card
    kv_efficiency: float  # of that again, when reading the KV cache
    layer_us: float  # launching one layer's kernels on a GPU
    metal_layer_us: float
    rocm_layer_us: float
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
    copy_efficiency: float  # of RAM's rated bandwidth, for uploads that are not page-locked
    miss_halving_tokens: float  # a cache that holds the experts of so many tokens halves misses
    draft_crowding: float  # the tokens' worth of a small cache that each drafted token wastes
    cpu_share_lag: float  # how much more the cache needs when the processor takes every miss
    experts_in_use: float  # the share that a long prompt needs at all
    tile_tokens: float  # idle places in an expert's last tile of a micro-batch
    activation_passes: float  # over a mixture's widest activations, in each layer
    without_matrix_units: float  # what is left of a GPU's speed at prompts


FITTED = Constants(
    cuda_efficiency=0.904,
    other_efficiency=0.848,
    ram_efficiency=0.614,
    laptop_factor=0.708,
    kv_efficiency=0.664,
    layer_us=47.1,
    metal_layer_us=112,
    rocm_layer_us=77.1,
    expert_layer_factor=1.65,
    old_build_factor=1.66,
    handover_us=81.8,
    cuda_weight_flops=19.1,
    other_weight_flops=26.4,
    gpu_verify_share=0.34,
    metal_verify_share=0.754,
    cpu_verify_share=0.382,
    kv_unpack_flops=26.4,
    link_efficiency=0.826,
    copy_efficiency=0.241,
    miss_halving_tokens=2.72,
    draft_crowding=0.848,
    cpu_share_lag=1.85,
    experts_in_use=0.872,
    tile_tokens=47.1,
    activation_passes=10.9,
    without_matrix_units=0.392,
)
