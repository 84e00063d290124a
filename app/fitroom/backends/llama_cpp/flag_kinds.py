"""llama-server's flags, sorted by what they can do to a plan.

The first kind are launch options: those of domain/options.py, and the forms that raw_flags.py
reads. The lists here are the rest. Commas join the spellings of one flag, and of its opposite.
"""

from collections.abc import Iterable

from fitroom.backends.flags import Flag, group_flags
from fitroom.domain.options import OPTIONS

# These cannot move memory or placement, and are passed on.
_PASSED_ON = """
    -h,--help,--usage --version --license -cl,--cache-list --completion-bash --list-devices
    --check-tensors --offline --perf,--no-perf -e,--escape,--no-escape --warmup,--no-warmup
    -dt,--defrag-thold -fitc,--fit-ctx

    -tb,--threads-batch -C,--cpu-mask -Cr,--cpu-range --cpu-strict --prio --poll --numa
    -Cb,--cpu-mask-batch -Crb,--cpu-range-batch --cpu-strict-batch --prio-batch --poll-batch

    --rope-scaling --rope-scale --rope-freq-base --rope-freq-scale --yarn-orig-ctx
    --yarn-ext-factor --yarn-attn-factor --yarn-beta-slow --yarn-beta-fast

    --log-disable --log-file --log-jsonl,--no-log-jsonl --log-colors --log-prompts-dir
    -v,--verbose,--log-verbose,-lv,--verbosity,--log-verbosity --log-prefix,--no-log-prefix
    --log-timestamps,--no-log-timestamps

    -n,--predict,--n-predict --keep --samplers -s,--seed --sampler-seq,--sampling-seq --ignore-eos
    --temp,--temperature --top-k --top-p --min-p --top-nsigma,--top-n-sigma --xtc-probability
    --xtc-threshold --typical,--typical-p --repeat-last-n --repeat-penalty --presence-penalty
    --frequency-penalty --dry-multiplier --dry-base --dry-allowed-length --dry-penalty-last-n
    --dry-sequence-breaker --adaptive-target --adaptive-decay --dynatemp-range --dynatemp-exp
    --mirostat --mirostat-lr --mirostat-ent -l,--logit-bias --grammar --grammar-file
    -j,--json-schema -jf,--json-schema-file -r,--reverse-prompt -sp,--special --spm-infill

    --spec-draft-threads,-td,--threads-draft --spec-draft-threads-batch,-tbd,--threads-batch-draft
    --spec-draft-cpu-mask,-Cd,--cpu-mask-draft --spec-draft-cpu-range,-Crd,--cpu-range-draft
    --spec-draft-cpu-strict,--cpu-strict-draft --spec-draft-prio,--prio-draft
    --spec-draft-poll,--poll-draft --spec-draft-cpu-mask-batch,-Cbd,--cpu-mask-batch-draft
    --spec-draft-cpu-strict-batch,--cpu-strict-batch-draft --spec-draft-sampling --spec-replace
    --spec-draft-prio-batch,--prio-batch-draft --spec-draft-poll-batch,--poll-batch-draft
    --spec-draft-n-min --draft-min,--draft-n-min --spec-draft-p-split,--draft-p-split
    --spec-synth-len --spec-synth-rates --spec-ngram-mod-n-min --spec-ngram-mod-n-match
    --spec-ngram-simple-size-n --spec-ngram-simple-min-hits --spec-ngram-map-k-size-n
    --spec-ngram-map-k-min-hits --spec-ngram-map-k4v-size-n --spec-ngram-map-k4v-min-hits
    --spec-ngram-size-n --spec-ngram-size-m --spec-ngram-min-hits

    -cms,--checkpoint-min-step -cpent,--checkpoint-every-n-tokens --cache-reuse
    --cache-idle-slots,--no-cache-idle-slots --cache-prompt,--no-cache-prompt
    --context-shift,--no-context-shift -cb,--cont-batching,-nocb,--no-cont-batching
    -sps,--slot-prompt-similarity --slot-save-path --sleep-idle-seconds

    --control-vector-layer-range --lora-init-without-apply --embd-normalize --tts-use-guide-tokens
    --video-fps --video-timestamp-interval --video-ffmpeg-dir --media-path

    -a,--alias --tags --reuse-port --path -to,--timeout --sse-ping-interval --threads-http
    --cors-origins --cors-methods --cors-headers --cors-credentials,--no-cors-credentials
    --ui,--webui,--no-ui,--no-webui --ui-config,--webui-config --ui-config-file,--webui-config-file
    --ui-mcp-proxy,--webui-mcp-proxy,--no-ui-mcp-proxy,--no-webui-mcp-proxy --tools --tools-runtime
    --mcp-servers-config --mcp-servers-json -ag,--agent,-no-ag,--no-agent --metrics --props
    --slots,--no-slots --models-dir --models-preset --models-max
    --models-autoload,--no-models-autoload

    --jinja,--no-jinja --chat-template --chat-template-file --chat-template-kwargs
    --reasoning-format -rea,--reasoning --reasoning-effort --reasoning-budget
    --reasoning-budget-message --reasoning-preserve,--no-reasoning-preserve
    --skip-chat-parsing,--no-skip-chat-parsing --prefill-assistant,--no-prefill-assistant
"""
# We cannot tell what these take. The plan says so, and the engine's own accounting checks it.
# A flag that is in no list is treated in the same way.
_UNCOUNTED = """
    --no-host -lzm,--lazy-mode --op-offload,--no-op-offload --override-kv -bs,--backend-sampling
    --lora --lora-scaled --control-vector --control-vector-scaled
    --embedding,--embeddings --rerank,--reranking --pooling
    -mmu,--mmproj-url -mmdev,--mmproj-device --image-min-tokens --image-max-tokens
    --mtmd-batch-max-tokens
    --spec-default --spec-draft-hf,-hfd,-hfrd,--hf-repo-draft -cd,--ctx-size-draft
    --spec-draft-override-tensor,-otd,--override-tensor-draft
    --spec-draft-backend-sampling,--no-spec-draft-backend-sampling
    -lcs,--lookup-cache-static -lcd,--lookup-cache-dynamic
    -mv,--model-vocoder -hfv,-hfrv,--hf-repo-v -hffv,--hf-file-v
"""
# These would load another model than the one that was planned, and are left out.
_OTHER_MODEL = """
    -m,--model -mu,--model-url -dr,--docker-repo -hf,-hfr,--hf-repo -hff,--hf-file
    --embd-gemma-default --fim-qwen-1.5b-default --fim-qwen-3b-default --fim-qwen-7b-default
    --fim-qwen-7b-spec --fim-qwen-14b-spec --fim-qwen-30b-default --gpt-oss-20b-default
    --gpt-oss-120b-default --vision-gemma-4b-default --vision-gemma-12b-default
"""
PASSED_ON, UNCOUNTED, OTHER_MODEL = (
    frozenset(text.replace(",", " ").split()) for text in (_PASSED_ON, _UNCOUNTED, _OTHER_MODEL)
)
_COMMA_LISTS = (
    *("--lora", "--lora-scaled", "--control-vector", "--control-vector-scaled", "--override-kv"),
    *("--override-tensor", "--spec-draft-override-tensor"),
)
_REPEATED = ("-l", "-r", "--dry-sequence-breaker")  # the engine takes several in no other way
_SPELLINGS = (
    *(group.split(",") for group in (_PASSED_ON + _UNCOUNTED).split()),
    *(option.flags + option.off_flags for option in OPTIONS.values()),
)
_FIRST_SPELLING = {spelling: group[0] for group in _SPELLINGS for spelling in group}


def uncounted_flags(words: Iterable[str]) -> list[Flag]:
    """Of the raw flags that are left once the options among them have been read."""
    return [flag for flag in group_flags(words) if flag.key not in PASSED_ON]


def each_once(flags: Iterable[Flag]) -> list[Flag]:
    """A later flag replaces an earlier one of any spelling, or adds to its list."""
    kept: dict[object, Flag] = {}
    for flag in flags:
        name = _FIRST_SPELLING.get(flag.key, flag.key)
        key = (name, flag.values) if name in _REPEATED else name
        earlier = kept.pop(key, None)
        if earlier and earlier.value and flag.value and name in _COMMA_LISTS:
            items = dict.fromkeys(f"{earlier.value},{flag.value}".split(","))
            flag = Flag(flag.name, (",".join(items),))
        kept[key] = flag
    return list(kept.values())
