"""Failures that no engine here can produce are given in the words that others have reported."""

import pytest

from fitroom.core.errors import Fix
from fitroom.engines.llama_cpp.diagnosis import diagnose, diagnose_survivor
from fitroom.engines.llama_cpp.log_reader import LogReader

STAMP = "0.04.199.428"
REPORTED = {
    "allocating 9857.00 MiB on device 0: cudaMalloc failed: out of memory": "out_of_gpu_memory",
    "CUDA error: out of memory": "out_of_gpu_memory",
    "vk::Device::allocateMemory: ErrorOutOfDeviceMemory": "out_of_gpu_memory",
    "error loading model: unable to allocate Vulkan0 buffer": "out_of_gpu_memory",
    "graph_reserve: failed to allocate compute buffers": "out_of_gpu_memory",
    "Insufficient Memory (08:kIOGPUCommandBufferCallbackErrorOutOfMemory)": "out_of_gpu_memory",
    "ggml_aligned_malloc: insufficient memory (attempted to allocate 9 MB)": "out_of_ram",
    "vk::Queue::submit: ErrorDeviceLost": "gpu_lost",
    "backend is in error state from a previous command buffer failure": "gpu_lost",
    "context type MTP requested but model doesn't contain MTP layers": "no_mtp_head",
    "failed to create MTP context": "mtp_failed",
    "unknown model architecture: 'qwen35moe'": "engine_too_old",
    "tensor 'blk.0.ffn_up.weight' has invalid ggml type 57": "engine_too_old",
    "missing tensor 'blk.40.ssm_conv1d.weight'": "engine_too_old",
    "wrong number of tensors; expected 753, got 733": "engine_too_old",
    "tensor 'output.weight' data is not within the file bounds": "damaged_file",
    "invalid magic characters: '<htm', expected 'GGUF'": "damaged_file",
    "failed to read tensor info": "damaged_file",
    "key qwen35moe.rope.dimension_sections has wrong array length; expected 4": "ollama_variant",
    "couldn't bind HTTP server socket, hostname: 127.0.0.1, port: 8460": "port_taken",
    "error: invalid argument: --mtp": "bad_flag",
    "error loading model: device Vulkan0 does not support split buffers": "bad_flag",
    "error while loading shared libraries: libgomp.so.1": "missing_library",
    "libc.so.6: version `GLIBC_2.38' not found (required by llama-server)": "missing_library",
    "dyld[1]: Library not loaded: @rpath/libmtmd.dylib": "missing_library",
    "CUDA driver version is insufficient for CUDA runtime version": "driver_too_old",
    "the provided PTX was compiled with an unsupported toolchain.": "driver_too_old",
    "ggml_vulkan: Error: Vulkan 1.2 required.": "driver_too_old",
    "mismatch between text model (n_embd = 2048) and mmproj (n_embd = 5120)": "wrong_projector",
    "Remote RPC server crashed or returned malformed response": "worker_lost",
    "CUDA error: no kernel image is available for execution on the device": "unsupported_gpu",
    "CUDA kernel mul_mat_q has no device code compatible with CUDA arch 520": "unsupported_gpu",
    "ROCm error: invalid device function": "unsupported_gpu",
    "Shared memory size too small for matrix multiplication.": "unsupported_gpu",
    "CUDA error: the resource allocation failed": "out_of_gpu_memory",
    "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED": "out_of_gpu_memory",
    "level_zero backend failed: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)": "out_of_gpu_memory",
    "failed to allocate buffer for kv cache": "out_of_gpu_memory",
    "failed to allocate the MoE cache buffers": "out_of_gpu_memory",
    "failed to allocate buffer for MoE cache": "out_of_gpu_memory",
    "CUDA error: shared object initialization failed": "pinning_failed",
    "error loading model: unable to allocate CUDA_Host buffer": "pinning_failed",
    "CUDA error: the launch timed out and was terminated": "gpu_timeout",
    "CUDA error: an illegal memory access was encountered": "gpu_fault",
    "CUDA error: unspecified launch failure": "gpu_fault",
    "CUDA error: CUDA-capable device(s) is/are busy or unavailable": "gpu_busy",
    "CUDA error: unknown error": "gpu_lost",
    "system has unsupported display driver / cuda driver combination": "driver_mismatch",
    "ggml_vulkan: compute pipeline creation failed for mul_mat_vec": "driver_too_old",
    "MoE cache is too small to hold the experts of one token": "expert_cache_failed",
    "MoE cache does not support tensor parallelism": "expert_cache_failed",
    "./src/llama-moe-cache.cpp:311: GGML_ASSERT(slot >= 0) failed": "expert_cache_failed",
    "MapViewOfFile failed: The paging file is too small for this operation": "out_of_ram",
    "K cache type q8_0 with block size 32 does not divide n_embd_head_k=80": "unusable_option",
    "SPLIT_MODE_TENSOR requires flash_attn to be enabled": "unusable_option",
    "failed to load draft model, 'small.gguf'": "bad_draft_model",
    "failed to load lora adapter 'style.gguf'": "bad_flag",
    "unknown pre-tokenizer type: 'flint'": "engine_too_old",
    "load_hparams: unknown projector type: inkling": "engine_too_old",
    "failed to load multimodal model, 'mmproj.gguf'": "wrong_projector",
    "failed to load GGUF split from m-00002-of-00003.gguf": "damaged_file",
    "corrupted model: 753 tensors expected but 400 found": "damaged_file",
    "no backends are loaded. hint: use ggml_backend_load()": "engine_broken",
}


@pytest.mark.parametrize(("line", "code"), REPORTED.items())
@pytest.mark.parametrize("prefix", ["", f"{STAMP} E any_function: "])
def test_each_failure_has_its_cause_and_the_line_that_shows_it(line, code, prefix):
    failure = diagnose(["loading", prefix + line, "exiting due to model loading error"], 1)
    assert (failure.code, failure.detail) == (code, prefix + line)
    assert failure.fix.label


@pytest.mark.parametrize(
    ("status", "code"),
    [
        (-9, "engine_killed"),
        (-4, "unsupported_processor"),
        (0xC000001D, "unsupported_processor"),
        (0xC0000135, "missing_library"),
        (0xC0000139, "missing_library"),
        (0xC0E90002, "engine_blocked"),
        (0xC0000906, "engine_blocked"),
        (0xC000012D, "out_of_ram"),
        (0xC0000006, "missing_file"),
    ],
)
def test_some_failures_have_only_a_status(status, code):
    assert diagnose([], status).code == code


def test_a_cause_wins_over_what_follows_from_it():
    no_room = ["cudaMalloc failed: out of memory", "failed to create MTP context"]
    no_ram = ["insufficient memory", "failed to allocate compute buffers"]
    assert diagnose(no_room, 1).code == "out_of_gpu_memory"
    assert diagnose(no_ram, 1).code == "out_of_ram"


def test_a_refusal_to_pin_is_blamed_only_for_the_drivers_next_failure():
    refusal = f"{STAMP} D failed to allocate 14950.00 MiB of pinned memory: out of memory"
    failure = diagnose([refusal, "CUDA error: out of memory"], -6)
    assert (failure.code, failure.fix) == ("pinning_failed", Fix.REPLAN)
    assert diagnose([refusal, "cudaMalloc failed: out of memory"], 1).code == "out_of_gpu_memory"
    assert diagnose([refusal, "something new"], 1).code == "engine_crashed"


@pytest.mark.parametrize(
    ("weights", "code"),
    [
        ("CUDA_Host model buffer size = 19200.00", "pinning_failed"),
        ("CUDA_Host model buffer size =  4096.00", "pinning_failed"),
        ("CUDA_Host model buffer size =   515.31", "out_of_gpu_memory"),  # only the embeddings
        ("CUDA_Host compute buffer size = 2100.00", "out_of_gpu_memory"),
        ("CPU_Mapped model buffer size = 19200.00", "out_of_gpu_memory"),
    ],
)
def test_much_pinned_ram_is_suspected_before_a_full_card(weights, code):
    load = [f"{STAMP} I load_tensors:    {weights} MiB", "listening on http://x"]
    error = f"{STAMP} E CUDA error: out of memory"
    assert diagnose([*load, error], -6).code == code
    assert diagnose([*load, "cudaMalloc failed: out of memory"], 1).code == "out_of_gpu_memory"
    reader = LogReader()  # It sees the line before the engine has finished aborting.
    reader.read([*load, error])
    assert reader.failure.code == diagnose([*reader.weight_lines, error], -6).code == code


def test_the_expert_cache_is_blamed_for_a_crash_with_no_other_cause():
    crash = ["ggml-backend.cpp:1568: GGML_ASSERT(tensor->buffer != NULL) failed"]
    failure = diagnose(crash, -6, expert_cache=True)
    assert (failure.code, failure.fix) == ("expert_cache_failed", Fix.REPLAN)
    assert diagnose(crash, -6).code == "engine_crashed"
    assert diagnose([], -15, expert_cache=True).code == "engine_crashed"  # somebody stopped it
    assert diagnose(["ErrorDeviceLost"], -6, expert_cache=True).code == "gpu_lost"


def test_an_unknown_failure_shows_the_end_of_the_log_and_is_not_misled():
    lines = [
        "llama_model_loader: - kv  12: general.description str = fixes missing tensor errors",
        f"{STAMP} I srv a user asked about CUDA error: out of memory",
        f"{STAMP} W common_fit_params: failed to fit params to free device memory",
        f"{STAMP} W Failed to allocate pinned memory (ErrorOutOfDeviceMemory)",
        "something new",
    ]
    failure = diagnose(lines, 0xC0000005)
    assert (failure.code, failure.fix) == ("engine_crashed", Fix.RETRY)
    assert "0XC0000005" in failure.message.upper()
    assert failure.detail.endswith("something new")
    assert not any(map(diagnose_survivor, lines))


def test_running_out_of_memory_is_noticed_in_an_engine_that_stays_up():
    reader, line = LogReader(), f"{STAMP} E graph_reserve: failed to allocate compute buffers"
    reader.read([line, "retrying without pipeline parallelism", "server is listening on http://x"])
    assert reader.failure is None
    reader.read([line])
    assert reader.failure.code == "out_of_gpu_memory"


def test_a_long_answer_has_a_speed_before_it_ends():
    reader, slot = LogReader(), f"{STAMP} I slot print_timing: id  0 | task 7 | "
    reader.read([slot + "processing task", slot + "new prompt, n_keep = 0, task.n_tokens = 900"])
    reader.read([slot + "n_gen =    140, tg =  44.80 t/s, tg_3s =  41.00 t/s"])
    activity = reader.activity
    assert (activity.requests, activity.latest.decode_tps, activity.context_tokens) == (1, 41, 1040)


def test_workers_are_told_apart_by_their_addresses():
    reader = LogReader({"127.0.0.1:1": "RPC0", "127.0.0.1:2": "RPC1"})
    sizes = [f"load_tensors: RPC0[127.0.0.1:{n}] model buffer size = {n}00.00 MiB" for n in (1, 2)]
    reader.read([*sizes, "listening on http://x"])
    assert [(device.id, device.used_mib) for device in reader.held] == [
        ("RPC0", 100),
        ("RPC1", 200),
    ]


def test_the_expert_cache_counts_as_held_on_its_card():
    reader = LogReader()
    weights = f"{STAMP} I load_tensors:      Vulkan0 model buffer size =   100.00 MiB"
    cache = f"{STAMP} I impl:  Vulkan0 MoE cache size =  13.61 MiB for 13.50 MiB of host experts"
    reader.read([weights, cache, "listening on http://x"])
    assert [(device.id, device.used_mib) for device in reader.held] == [("Vulkan0", 114)]


def test_a_tensor_split_is_on_the_cards_in_unknown_shares():
    reader = LogReader()
    sizes = [f"load_tensors: {name} model buffer size = 10.83 MiB" for name in ("CPU", "Meta()")]
    reader.read([*sizes, "listening on http://x"])
    assert (reader.activity.on_gpu, reader.held) == (True, ())


PROJECTOR_SIZE = "load_hparams: model size:         857.60 MiB"


@pytest.mark.parametrize(
    ("projector", "used_mib"),
    [
        (["clip_ctx: CLIP using CUDA0 backend", PROJECTOR_SIZE], 2408),
        ([PROJECTOR_SIZE, "mtmd_backends: using CUDA0 backend"], 2408),
        ([PROJECTOR_SIZE, "mtmd_backends: using CPU backend"], 1550),
    ],
)
def test_the_projector_counts_on_its_device_in_either_order(projector, used_mib):
    model = [
        "load_model: loading model 'm.gguf'",
        "load_tensors:        CUDA0 model buffer size =  1000.00 MiB",
        "sched_reserve:       CUDA0 compute buffer size =   300.00 MiB",
    ]
    its_buffer = "mtmd_context:      CUDA0 compute buffer size =   250.00 MiB"
    reader = LogReader()
    for _ in range(2):  # An engine that wakes loads everything again.
        reader.read([*model, *projector, its_buffer, "all slots are idle"])
        assert [(device.id, device.used_mib) for device in reader.held] == [("CUDA0", used_mib)]


def test_only_an_answer_that_ran_alone_to_its_end_is_kept():
    def line(slot, text):
        return f"{STAMP} I slot print_timing: id  {slot} | task 7 | {text}"

    def end(slot, tps):
        timing = f"       eval time = 1.00 ms /   100 tokens (1.00 ms per token, {tps} tokens per"
        return [line(slot, timing), line(slot, "stop processing: n_tokens = 150")]

    reader = LogReader()
    reader.read([line(0, "processing task"), *end(0, "40.00"), line(0, "processing task")])
    reader.read([line(1, "processing task"), *end(1, "20.00"), *end(0, "25.00")])
    reader.read([line(0, "processing task"), line(0, "stop processing: n_tokens = 9")])
    assert (reader.activity.answered, reader.activity.last_answer.decode_tps) == (3, 40)
