"""The ways in which llama.cpp fails: what it prints or exits with, the cause and the remedy."""

from dataclasses import dataclass

from fitroom.core.errors import Fix

_SIGILL = -4
_SIGABRT = -6
_SIGBUS = -7
SIGKILL = -9
_SIGSEGV = -11
ACCESS_VIOLATION = 0xC0000005
# On Windows abort() ends in the last two.
CRASH_STATUSES = (_SIGABRT, _SIGSEGV, ACCESS_VIOLATION, 0xC0000409, 3)
VISUAL_CPP_REMEDY = (
    "Install the latest Microsoft Visual C++ Redistributable "
    "(https://learn.microsoft.com/cpp/windows/latest-supported-vc-redist), and try again."
)


@dataclass(frozen=True)
class Cause:
    """One known failure: how to recognise it, and what to tell the user."""

    code: str
    message: str
    fix: Fix | None
    fragments: tuple[str, ...] = ()  # patterns, any of which shows it in the log
    statuses: tuple[int, ...] = ()  # exit statuses that show it
    survives: bool = False  # the engine can stay up after this, and fail every request
    after: str = ""  # the fragments count only if the log also has this
    every_build: bool = False  # no other official build would run either
    windows_errors: tuple[int, ...] = ()  # with which Windows refuses to start the program


PORT_TAKEN = Cause(
    "port_taken",
    "The server's port is taken by another program, or reserved by the system.",
    Fix.OTHER_PORT,
    ("couldn't bind HTTP server socket",),
)
PINNING_FAILED = Cause(
    "pinning_failed",
    "The system could not pin (lock) enough RAM for fast transfers to the GPU. "
    "A plan that maps the file needs none.",
    Fix.REPLAN,
    (
        r"(unable|failed) to allocate \w+_Host buffer",
        "shared object initialization failed",
        "part or all of the requested memory range is already mapped",
    ),
)
EXPERT_CACHE_FAILED = Cause(
    "expert_cache_failed",
    "The engine's expert cache failed. The model can run without it.",
    Fix.REPLAN,
    (
        "MoE cache (does not support|requires|is too small)",
        "MoE cache (context|lookup)",
        r"llama-moe-cache\.cpp:\d+",
    ),
)
NO_RUNTIME = Cause(
    "missing_library",
    f"The engine needs a Windows library that is missing or too old. {VISUAL_CPP_REMEDY}",
    Fix.RETRY,
    # Not found; lacks a function; is for another processor; failed to start.
    statuses=(0xC0000135, 0xC0000139, 0xC000007B, 0xC0000142),
    every_build=True,
)
_BLOCKED = Cause(
    "engine_blocked",
    "Windows refuses to run llama.cpp, whose programs are not signed. Turn off Smart App Control "
    "(Windows Security, App & browser control), or ask your administrator to allow the engine, "
    "and try again. Or use Ollama, which is signed.",
    Fix.RETRY,
    statuses=(0xC0E90002, 0xC0000428, 0xC0000361),
    every_build=True,
    windows_errors=(577, 1260, 4551),
)
_VIRUS_SCANNER = Cause(
    "engine_blocked",
    "A virus scanner has blocked the engine. Allow Fitroom's engines folder in it, and try again.",
    Fix.RETRY,
    statuses=(0xC0000906, 0xC0000907),
    every_build=True,
    windows_errors=(225, 226),
)
GATEKEEPER = Cause(
    "engine_blocked",
    "macOS refuses to run this engine, because it was downloaded by another program. Allow it in "
    "System Settings, Privacy & Security, or let Fitroom install one.",
    Fix.UPDATE_ENGINE,
    ("library load disallowed by system policy",),
)


def _bad_flag(message: str, *fragments: str) -> Cause:
    return Cause("bad_flag", message, Fix.DROP_FLAGS, fragments)


def _unusable_option(message: str, *fragments: str) -> Cause:
    return Cause("unusable_option", message, Fix.AUTOMATIC_SETTINGS, fragments)


# The first match wins, so a cause comes before the ones that merely follow from it.
CAUSES = (
    NO_RUNTIME,
    _BLOCKED,
    _VIRUS_SCANNER,
    GATEKEEPER,
    _bad_flag(
        "The engine does not accept one of the flags that it was given.",
        "error: invalid argument:",
        "error while handling argument",
    ),
    _bad_flag(
        "This build of the engine cannot split a model by rows. Use the layer split mode.",
        "does not support split buffers",
    ),
    _bad_flag(
        "A LoRA adapter or control vector cannot be read, or was made for another model.",
        "failed to (load|apply) lora adapter",
        "failed to load control vector",
        "control vector n_embd does not match",
    ),
    _bad_flag(
        "The engine cannot use this chat template.",
        "chat template parsing error",
        "the supplied chat template is not supported",
    ),
    _bad_flag("The main GPU that was named does not exist.", "invalid value for main_gpu"),
    _unusable_option(
        "This model cannot use that KV cache type.",
        r"[KV] cache type \S+ with block size \d+ does not divide",
        "does not support different K",
        "V cache.* requires flash_attn",
        r"pre-allocated tensor \(cache_",
    ),
    _unusable_option(
        "The tensor split mode does not work with this model or these settings.",
        "SPLIT_MODE_TENSOR (requires|not implemented)",
        "not supported by the meta backend",
        "unsupported mul_mat split states",
    ),
    _unusable_option(
        "This model reads its whole input at once, so it needs a larger micro-batch.",
        "requires n_ubatch >= n_tokens",
    ),
    PORT_TAKEN,
    Cause(
        "worker_mismatch",
        "A worker runs a different build of llama.cpp. Both ends must run the same one.",
        Fix.UPDATE_ENGINE,
        ("RPC server version mismatch", "RPC handshake failed"),
    ),
    Cause(
        "worker_lost",
        "A worker has stopped, or the network to it was lost.",
        Fix.RETRY,
        ("Remote RPC server crashed or returned malformed response",),
    ),
    Cause(
        "worker_unreachable",
        "A worker cannot be reached. Check that it runs, and its address.",
        Fix.RETRY,
        ("ggml-rpc.*Failed to connect to", "Cannot resolve host"),
    ),
    Cause(
        "missing_library",
        "llama.cpp's official builds need the system's OpenMP and OpenSSL 3 libraries. Install "
        "them (on Debian or Ubuntu: `sudo apt install libgomp1 libssl3`), and try again.",
        Fix.RETRY,
        (r"loading shared libraries: lib(gomp|ssl|crypto)\.so",),
        every_build=True,
    ),
    Cause(
        "missing_library",
        "The SYCL build needs Intel's oneAPI runtime, in the version that it was built with. "
        "Install that and run its setvars.sh before Fitroom, or use the Vulkan build.",
        Fix.UPDATE_ENGINE,
        (r"loading shared libraries: lib(sycl|svml|mkl|imf|intlc|irng|dnnl)",),
    ),
    Cause(
        "missing_library",
        "The engine needs a system library that this computer lacks, or a newer version of one. "
        "Another build may run.",
        Fix.UPDATE_ENGINE,
        (
            "error while loading shared libraries",
            r"' not found \(required by",
            "Library not loaded",
        ),
    ),
    Cause(
        "engine_broken",
        "The engine's own libraries are missing, or come from different builds.",
        Fix.UPDATE_ENGINE,
        ("no backends are loaded", "no CPU backend found", "incompatible API version"),
    ),
    PINNING_FAILED,
    # The engine survives a refusal to pin, but the driver may then fail at its next call.
    Cause(
        "pinning_failed",
        "The GPU's driver ran out of memory, probably because too much RAM was pinned (locked) "
        "for it. A plan that maps the file pins none.",
        Fix.REPLAN,
        ("(CUDA|ROCm) error: (out of memory|resource already mapped)",),
        survives=True,
        after="|".join(
            (
                r"failed to (allocate|register) [\d.]+ MiB of pinned memory",
                # At our log level, b11669's only sign is weights that went into unpinned RAM.
                " CPU model buffer size",
                # Later builds pin in parts, and log them all as pinned. So any request for
                # 2,000 MiB or more is suspect, which is the smallest budget that was reported.
                r"_Host model buffer size = +([2-9]\d{3}|\d{5,})\.",
            )
        ),
    ),
    Cause(
        "out_of_gpu_memory",
        "The GPU ran out of memory.",
        Fix.REPLAN,
        (
            "cudaMalloc failed: out of memory",
            "(CUDA|ROCm) error: out of memory",
            "ErrorOutOfDeviceMemory",
            r"(unable|failed) to allocate (Vulkan|CUDA|ROCm|MTL|RPC)\d\S* buffer",
            "kIOGPUCommandBufferCallbackErrorOutOfMemory",
            "the resource allocation failed",
            "CUBLAS_STATUS_ALLOC_FAILED",
            # What cuBLAS says when it has no room to start.
            "CUBLAS_STATUS_NOT_INITIALIZED|the library was not initialized",
            "RESULT_ERROR_OUT_OF_(DEVICE_MEMORY|RESOURCES)",
            "Requested preallocation size is too large",
            "failed to allocate (the MoE cache buffers|buffer for MoE cache)",
        ),
        survives=True,
    ),
    Cause(
        "out_of_ram",
        "The computer ran out of RAM.",
        Fix.REPLAN,
        (
            "insufficient memory",
            r"(unable|failed) to allocate CPU\S* buffer",
            "std::bad_alloc",
            "ErrorOutOfHostMemory",
            "RESULT_ERROR_OUT_OF_HOST_MEMORY",
            "posix_memalign failed",
            "mmap failed: Cannot allocate memory",
            "paging file is too small",
            "failed to allocate output buffer",
        ),
        (0xC0000017, 0xC000012D),
    ),
    Cause(
        "out_of_gpu_memory",
        "The GPU ran out of memory for the engine's working space.",
        Fix.REPLAN,
        ("failed to allocate compute", "failed to allocate buffer for (kv|rs) cache"),
        survives=True,
    ),
    Cause(
        "repack_failed",
        "The engine cannot run this model with weights that are repacked for this processor.",
        Fix.REPLAN,
        (r"GGML_ASSERT\(\*cur_backend_id != -1\)",),
        after="AMX model buffer size",
    ),
    EXPERT_CACHE_FAILED,
    Cause(
        "unsupported_gpu",
        "This build of the engine has no code for this GPU. Another build may.",
        Fix.UPDATE_ENGINE,
        (
            "no kernel image is available",
            "has no device code compatible with",
            "invalid device function",
            "device kernel image is invalid",
            "CUBLAS_STATUS_ARCH_MISMATCH|requires an architectural feature absent",
            "rocBLAS error: Cannot read",
            "Shared memory size too small",
            "does not support 16-bit storage",
        ),
    ),
    Cause(
        "gpu_timeout",
        "The system stopped the GPU, because one step took too long on a card that also draws "
        "the screen. If it happens again, choose a smaller micro-batch.",
        Fix.RETRY,
        (
            "the launch timed out",
            "kIOGPUCommandBufferCallbackError(Timeout|ImpactingInteractivity)",
        ),
        survives=True,
    ),
    Cause(
        "gpu_busy",
        "Another program has the GPU to itself. Close that program.",
        Fix.RETRY,
        ("busy or unavailable",),
    ),
    Cause(
        "gpu_fault",
        "The GPU reported a fault. The usual causes are an overclocked or overheated card, "
        "and a bug in the driver or the engine.",
        Fix.RETRY,
        (
            "an illegal (memory access|instruction) was encountered",
            "unspecified launch failure",
            "error: misaligned address",
            "uncorrectable ECC error",
            "CUBLAS_STATUS_EXECUTION_FAILED|the function failed to launch on the GPU",
        ),
    ),
    Cause(
        "gpu_lost",
        "The GPU stopped responding: its driver was reset, or the computer slept.",
        Fix.RETRY,
        (
            "ErrorDeviceLost",
            "RESULT_ERROR_DEVICE_LOST",
            "backend is in error state",
            "CUDA error: unknown error",
        ),
        survives=True,
    ),
    Cause(
        "no_mtp_head",
        "This file has no MTP head, the part of a model that drafts tokens ahead.",
        Fix.MTP_OFF,
        ("doesn't contain MTP layers", "MTP requires (n_layer_nextn|the NextN block)"),
    ),
    Cause(
        "mtp_failed",
        "The engine could not set up MTP drafting, probably for lack of memory.",
        Fix.MTP_OFF,
        ("failed to create MTP context",),
    ),
    Cause(
        "wrong_projector",
        "The vision projector belongs to a different model.",
        Fix.IMAGES_OFF,
        ("mismatch between text model",),
    ),
    Cause(
        "engine_too_old",
        "The engine is too old for this model's vision projector.",
        Fix.UPDATE_ENGINE,
        ("[Uu]nknown (vision )?projector type",),
    ),
    Cause(
        "wrong_projector",
        "The vision projector cannot be loaded.",
        Fix.IMAGES_OFF,
        ("failed to load multimodal model",),
    ),
    Cause(
        "bad_draft_model",
        "The draft model cannot be loaded.",
        Fix.AUTOMATIC_SETTINGS,
        ("failed to load draft model",),
    ),
    Cause(
        "not_a_model",
        "This file is a vision projector or a later part of a model, "
        "and cannot run alone. Choose the model's main file.",
        None,
        ("CLIP cannot be used as main model", "must be loaded with the first split"),
    ),
    Cause(
        "ollama_variant",
        "This file is Ollama's own variant of the model, which llama.cpp cannot load. "
        "Run it with Ollama, or download the model from its publisher.",
        Fix.DOWNLOAD_AGAIN,
        (r"rope\.dimension_sections has wrong array length",),
    ),
    Cause(
        "engine_too_old",
        "The engine is too old for this model.",
        Fix.UPDATE_ENGINE,
        (
            "(unknown|unsupported) model architecture",
            "unknown (pre-tokenizer type|tokenizer:)",
            "only supports up to version",
            "has invalid ggml type",
            "missing tensor",
            "wrong number of tensors",
        ),
    ),
    Cause(
        "damaged_file",
        "The model's file is damaged or incomplete.",
        Fix.DOWNLOAD_AGAIN,
        (
            "not within the file bounds",
            "invalid magic",
            "failed to read (magic|header|key-value pairs|tensor info|tensor data)",
            "corrupted model:",
            "(has|tensors with) invalid data",
            "unexpectedly reached end of file",
            "invalid split (count|file)",
            "failed to load GGUF split",
        ),
    ),
    Cause(
        "missing_file",
        "The model's file cannot be opened. Was it moved, or is its drive unplugged?",
        Fix.RETRY,
        ("failed to open GGUF file", "read error: Input/output error"),
        (_SIGBUS, 0xC0000006),  # a mapped page that can no longer be read
    ),
    Cause(
        "driver_too_old",
        "The graphics driver is too old for this build of the engine. "
        "Update the driver, or install a build that suits it.",
        Fix.UPDATE_ENGINE,
        (
            "CUDA driver version is insufficient",
            "unsupported toolchain",
            "PTX JIT compil",
            "API call is not supported in the installed CUDA driver",
            r"Vulkan 1\.2 required",
            "ErrorIncompatibleDriver",
            "(pipeline|pipeline layout|shader module) creation failed",
        ),
    ),
    Cause(
        "driver_mismatch",
        "The graphics driver was changed while it was in use. Restart the computer.",
        Fix.RETRY,
        ("unsupported display driver / cuda driver combination", "forward compatibility was"),
    ),
    Cause(
        "unsupported_processor",
        "This build of the engine uses instructions that this processor does not have.",
        Fix.UPDATE_ENGINE,
        statuses=(_SIGILL, 0xC000001D),
    ),
    Cause(
        "engine_killed",
        "The engine was killed. The system does that when RAM runs out.",
        Fix.REPLAN,
        statuses=(SIGKILL,),
    ),
)
