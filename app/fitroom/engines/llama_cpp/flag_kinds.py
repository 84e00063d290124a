"""llama-server's flags, sorted by what they can do to a plan.

The first kind are launch options: those of core/options.py, and the forms that raw_flags.py
reads. Commas join the spellings of one flag, and of its opposite. Each = stands before a value:
a number (N), TEXT, JSON, or a PATH that must exist.
"""

from collections.abc import Iterable

from fitroom.core.options import OPTIONS, Option
from fitroom.core.speculation import METHODS
from fitroom.engines.flags import SERVER_FLAGS, Flag, group_flags, words_of

# Other forms of the launch options.
_OPTION_FORMS = """
    --cpu-moe,-cmoe --spec-draft-cpu-moe,-cmoed,--cpu-moe-draft --kv-unified-per-slot=N
    --mmproj-auto,--no-mmproj,--no-mmproj-auto --mmap,--no-mmap --mlock
    --direct-io,-dio,--no-direct-io,-ndio --spec-type=TEXT --spec-draft-p-min,--draft-p-min=N
    --spec-draft-n-max,--draft-max,--draft,--draft-n=N
"""
# With these the engine prints something and starts no server, so they are left out.
_PRINTS = "-h,--help,--usage --version --license -cl,--cache-list --completion-bash --list-devices"
# These cannot move memory or placement, and are passed on.
_PASSED_ON = """
    --check-tensors --offline --perf,--no-perf -e,--escape,--no-escape --warmup,--no-warmup
    -dt,--defrag-thold=N -fitc,--fit-ctx=N

    -tb,--threads-batch=N -C,--cpu-mask=TEXT -Cr,--cpu-range=TEXT --cpu-strict=N --prio=N --poll=N
    --numa=TEXT -Cb,--cpu-mask-batch=TEXT -Crb,--cpu-range-batch=TEXT --cpu-strict-batch=N
    --prio-batch=N --poll-batch=N

    --rope-scaling=TEXT --rope-scale=N --rope-freq-base=N --rope-freq-scale=N --yarn-orig-ctx=N
    --yarn-ext-factor=N --yarn-attn-factor=N --yarn-beta-slow=N --yarn-beta-fast=N

    --log-disable --log-file=TEXT --log-jsonl,--no-log-jsonl --log-colors=TEXT
    --log-prompts-dir=TEXT -v,--verbose,--log-verbose -lv,--verbosity,--log-verbosity=N
    --log-prefix,--no-log-prefix --log-timestamps,--no-log-timestamps

    -n,--predict,--n-predict=N --keep=N --samplers=TEXT -s,--seed=N
    --sampler-seq,--sampling-seq=TEXT --ignore-eos --temp,--temperature=N --top-k=N --top-p=N
    --min-p=N --top-nsigma,--top-n-sigma=N --xtc-probability=N --xtc-threshold=N
    --typical,--typical-p=N --repeat-last-n=N --repeat-penalty=N --presence-penalty=N
    --frequency-penalty=N --dry-multiplier=N --dry-base=N --dry-allowed-length=N
    --dry-penalty-last-n=N --dry-sequence-breaker=TEXT --adaptive-target=N --adaptive-decay=N
    --dynatemp-range=N --dynatemp-exp=N --mirostat=N --mirostat-lr=N --mirostat-ent=N
    -l,--logit-bias=TEXT --grammar=TEXT --grammar-file=PATH -j,--json-schema=JSON
    -jf,--json-schema-file=PATH -r,--reverse-prompt=TEXT -sp,--special --spm-infill

    --spec-draft-threads,-td,--threads-draft=N
    --spec-draft-threads-batch,-tbd,--threads-batch-draft=N
    --spec-draft-cpu-mask,-Cd,--cpu-mask-draft=TEXT
    --spec-draft-cpu-range,-Crd,--cpu-range-draft=TEXT --spec-draft-cpu-strict,--cpu-strict-draft=N
    --spec-draft-prio,--prio-draft=N --spec-draft-poll,--poll-draft=N
    --spec-draft-cpu-mask-batch,-Cbd,--cpu-mask-batch-draft=TEXT
    --spec-draft-cpu-strict-batch,--cpu-strict-batch-draft=N
    --spec-replace=TEXT=TEXT --spec-draft-prio-batch,--prio-batch-draft=N
    --spec-draft-poll-batch,--poll-batch-draft=N --spec-draft-n-min,--draft-min,--draft-n-min=N
    --spec-draft-p-split,--draft-p-split=N --spec-synth-len=N --spec-synth-rates=TEXT
    --spec-ngram-mod-n-min=N --spec-ngram-mod-n-match=N --spec-ngram-simple-size-n=N
    --spec-ngram-simple-min-hits=N --spec-ngram-map-k-size-n=N --spec-ngram-map-k-min-hits=N
    --spec-ngram-map-k4v-size-n=N --spec-ngram-map-k4v-min-hits=N --spec-ngram-size-n=N
    --spec-ngram-size-m=N --spec-ngram-min-hits=N

    -cms,--checkpoint-min-step=N -cpent,--checkpoint-every-n-tokens=N --cache-reuse=N
    --cache-idle-slots,--no-cache-idle-slots --cache-prompt,--no-cache-prompt
    --context-shift,--no-context-shift -cb,--cont-batching,-nocb,--no-cont-batching
    -sps,--slot-prompt-similarity=N --slot-save-path=PATH --sleep-idle-seconds=N

    --control-vector-layer-range=N=N --lora-init-without-apply --embd-normalize=N
    --tts-use-guide-tokens --video-fps=N --video-timestamp-interval=N --video-ffmpeg-dir=PATH
    --media-path=PATH

    -a,--alias=TEXT --tags=TEXT --reuse-port --path=PATH -to,--timeout=N --sse-ping-interval=N
    --threads-http=N --cors-origins=TEXT --cors-methods=TEXT --cors-headers=TEXT
    --cors-credentials,--no-cors-credentials --ui,--webui,--no-ui,--no-webui
    --ui-config,--webui-config=JSON --ui-config-file,--webui-config-file=PATH
    --ui-mcp-proxy,--webui-mcp-proxy,--no-ui-mcp-proxy,--no-webui-mcp-proxy --tools=TEXT
    --tools-runtime=TEXT --mcp-servers-config=PATH --mcp-servers-json=JSON
    -ag,--agent,-no-ag,--no-agent --metrics --props --slots,--no-slots --models-dir=PATH
    --models-preset=PATH --models-max=N --models-autoload,--no-models-autoload

    --jinja,--no-jinja --chat-template=TEXT --chat-template-file=PATH --chat-template-kwargs=JSON
    --reasoning-format=TEXT -rea,--reasoning=TEXT --reasoning-effort=TEXT --reasoning-budget=N
    --reasoning-budget-message=TEXT --reasoning-preserve,--no-reasoning-preserve
    --skip-chat-parsing,--no-skip-chat-parsing --prefill-assistant,--no-prefill-assistant
"""
# We cannot tell what these take. The plan says so, and the engine's own accounting checks it.
# A flag that is in no list is treated in the same way.
_UNCOUNTED = """
    --no-host -lzm,--lazy-mode=TEXT --override-kv=TEXT
    --lora=PATH --lora-scaled=PATH --control-vector=PATH
    --control-vector-scaled=PATH --embedding,--embeddings --rerank,--reranking --pooling=TEXT
    -mmu,--mmproj-url=TEXT -mmdev,--mmproj-device=TEXT --image-min-tokens=N --image-max-tokens=N
    --mtmd-batch-max-tokens=N --spec-default --spec-draft-hf,-hfd,-hfrd,--hf-repo-draft=TEXT
    -cd,--ctx-size-draft=N --spec-draft-override-tensor,-otd,--override-tensor-draft=TEXT
    --spec-draft-backend-sampling,--no-spec-draft-backend-sampling -lcs,--lookup-cache-static=PATH
    -lcd,--lookup-cache-dynamic=TEXT -mv,--model-vocoder=PATH -hfv,-hfrv,--hf-repo-v=TEXT
    -hffv,--hf-file-v=TEXT
"""
# These would load another model than the one that was planned, and are left out.
_OTHER_MODEL = """
    -m,--model=PATH -mu,--model-url=TEXT -dr,--docker-repo=TEXT -hf,-hfr,--hf-repo=TEXT
    -hff,--hf-file=TEXT --embd-gemma-default --fim-qwen-1.5b-default --fim-qwen-3b-default
    --fim-qwen-7b-default --fim-qwen-7b-spec --fim-qwen-14b-spec --fim-qwen-30b-default
    --gpt-oss-20b-default --gpt-oss-120b-default --vision-gemma-4b-default
    --vision-gemma-12b-default
"""
COMMA_LISTS = (
    "--lora",
    "--lora-scaled",
    "--control-vector",
    "--control-vector-scaled",
    "--override-kv",
    "--override-tensor",
    "--spec-draft-override-tensor",
)
# With these a server runs programs, hands out or writes over files, or lets others in.
_GRANTING_ACCESS = """
    --tools --tools-runtime --agent --mcp-servers-config --mcp-servers-json --ui-mcp-proxy
    --video-ffmpeg-dir --path --media-path --ui-config-file --models-dir --models-preset
    --slot-save-path --log-file --log-prompts-dir --lookup-cache-dynamic --rpc --reuse-port
    --cors-origins --cors-methods --cors-headers --cors-credentials
"""
_REPEATED = ("-l", "-r", "--dry-sequence-breaker")  # the engine takes several in no other way


def _entries(*lists: str) -> dict[str, tuple[tuple[str, ...], tuple[str, ...]]]:
    """Map each spelling to all the spellings of its flag and the kinds of its values."""
    entries = (entry.split("=") for entry in " ".join(lists).split())
    return {
        name: (tuple(names.split(",")), tuple(values))
        for names, *values in entries
        for name in names.split(",")
    }


def _option_entry(option: Option) -> str:
    names = ",".join(option.flags + option.off_flags)
    return f"{names}=TEXT" if option.type.flag_takes_value else names


PRINTS = frozenset(_entries(_PRINTS))
PASSED_ON = frozenset(_entries(_PASSED_ON))
UNCOUNTED = frozenset(_entries(_UNCOUNTED))
OTHER_MODEL = frozenset(_entries(_OTHER_MODEL))
_KNOWN = _entries(
    *(f"{name}=TEXT" for name in SERVER_FLAGS),
    *(f"{method.length_flag}=N" for method in METHODS.values() if method.length_flag),
    *(_option_entry(option) for option in OPTIONS.values() if option.flags),
    "-hft,--hf-token=TEXT",
    _OPTION_FORMS,
    _PRINTS,
    _PASSED_ON,
    _UNCOUNTED,
    _OTHER_MODEL,
)


def spellings(name: str) -> tuple[str, ...]:
    """Return every spelling of this flag and of its opposite."""
    return _KNOWN[name][0] if name in _KNOWN else (name,)


def grants_access(name: str) -> bool:
    """Return whether the flag runs programs, exposes or overwrites files, or lets others in."""
    is_listed = not set(spellings(name)).isdisjoint(_GRANTING_ACCESS.split())
    return is_listed and not name.startswith(("--no-", "-no-"))


def value_kinds(name: str) -> tuple[str, ...] | None:
    """Return the kinds of the flag's values, or None for a flag that we do not know."""
    return _KNOWN[name][1] if name in _KNOWN else None


def long_spellings(name: str, opposite: bool = False) -> list[str]:
    """Return the long spellings that mean the same as this long flag, or else its opposite."""
    negative = name.startswith("--no-") != opposite
    return [s for s in spellings(name) if s.startswith("--") and s.startswith("--no-") == negative]


def uncounted_flags(words: Iterable[str]) -> list[Flag]:
    """Return the raw flags whose memory the planner cannot count.

    `words` are those that are left once the launch options among them have been read.
    """
    return [flag for flag in group_flags(words) if flag.key not in PASSED_ON]


def uncounted_words(words: Iterable[str]) -> tuple[str, ...]:
    """Return `uncounted_flags` as the words of a command."""
    return tuple(words_of(uncounted_flags(words)))


def each_once(flags: Iterable[Flag]) -> list[Flag]:
    """Remove duplicates. A later flag replaces one of any spelling, or adds to its list."""
    kept: dict[object, Flag] = {}
    for flag in flags:
        name = spellings(flag.key)[0]
        key = (name, flag.values) if name in _REPEATED else name
        earlier = kept.pop(key, None)
        if earlier and earlier.value and flag.value and name in COMMA_LISTS:
            items = dict.fromkeys(f"{earlier.value},{flag.value}".split(","))
            flag = Flag(flag.name, (",".join(items),))
        kept[key] = flag
    return list(kept.values())
