import pytest

from fitroom.core.errors import FitroomError
from fitroom.core.options import WHOLE_CONTEXT, LaunchOptions, chosen
from fitroom.engines.flags import without_server_flags
from fitroom.engines.llama_cpp.raw_flags import read_flags


def read(flags, **below):
    return read_flags(LaunchOptions(raw_flags=tuple(flags.split()), **below))[0]


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("-c 65536 -np 2", LaunchOptions(context=32768, slots=2)),
        ("--ctx_size=8192 -c=4096", LaunchOptions(context=4096)),
        ("-c 0 -t -1 -ngl -1 -ts 0,0 -fa -1", LaunchOptions(context=WHOLE_CONTEXT)),
        ("-t -2 -ub 0 -mg -1", LaunchOptions()),
        ("-c 100000 -np 4 -kvu", LaunchOptions(context=100000, slots=4, kv_unified=True)),
        ("-c 8192 -np 2 -kvu -no-kvu", LaunchOptions(context=4096, slots=2, kv_unified=False)),
        (
            "-c 0 -np 2 -kvu --kv-unified-per-slot 4096",
            LaunchOptions(context=4096, slots=2, kv_unified=True, kv_pool=8192),
        ),
        ("-ctk q8_0 -ctv q8_0 -ub 2048 -t 6", LaunchOptions(kv="q8_0", ubatch=2048, threads=6)),
        ("-ctk q8_0 -ctv q4_0", LaunchOptions(kv_k="q8_0", kv_v="q4_0")),
        (
            "-ngl all -ncmoe 23 -ts 3/1",
            LaunchOptions(gpu_layers=999, n_cpu_moe=23, tensor_split=(3, 1)),
        ),
        ("-ot .ffn_.*_exps.=CPU -ncmoe 3", LaunchOptions(n_cpu_moe=999)),
        (
            "-ot blk.1=CUDA0 -ot exps=CPU",
            LaunchOptions(n_cpu_moe=999, override_tensor=("blk.1=CUDA0",)),
        ),
        ("-ot exps=CPU,blk.1=CUDA0", LaunchOptions(override_tensor=("exps=CPU", "blk.1=CUDA0"))),
        ("--cpu-moe --no-mmap --mlock", LaunchOptions(n_cpu_moe=999, load_mode="mlock")),
        ("--no-mmap -dio -ndio", LaunchOptions(load_mode="none")),
        ("-fitt 512,2048 -fa", LaunchOptions(reserve_mib=2048, flash_attention=True)),
        ("--mmproj mm.gguf --no-mmproj", LaunchOptions()),
        ("--spec-type draft-mtp --spec-draft-p-min 0.5", LaunchOptions(mtp=3, mtp_p_min=0.5)),
        ("--spec-type none --draft-max 8", LaunchOptions(mtp=0)),
        (
            "--spec-type ngram-mod --draft-max 64",
            LaunchOptions(mtp=0, speculation=("ngram-mod",), ngram_tokens=64),
        ),
        ("-md d.gguf --spec-draft-n-max 8", LaunchOptions(draft_model="d.gguf", draft_tokens=8)),
    ],
)
def test_flags_become_options(flags, options):
    assert read(flags) == options


@pytest.mark.parametrize(
    "flags",
    ["--temp 0.6 --turbo", "-ctk f8_e4m3", "-hfd a/b --spec-draft-n-max 8", "-l 1+1 -l 2-1"],
)
def test_the_rest_is_left_for_the_engine(flags):
    assert chosen(read(flags)) == {"raw_flags": tuple(flags.split())}


@pytest.mark.parametrize(
    "flags", ["-ub many", "--threads", "-ts 1e308,1e308", "-kvu yes", "--spec-type", "-ot exps"]
)
def test_a_wrong_value_is_refused_by_its_flag(flags):
    with pytest.raises(FitroomError, match=f"The flag {flags.split()[0]}: "):
        read(flags)


@pytest.mark.parametrize(
    ("flags", "tokens", "note"),
    [
        ("ngram-mod --list-devices", None, "--list-devices was left out"),
        ("ngram-mod --spec-ngram-simple-size-m 8", None, "its n-gram method is not chosen"),
        (
            "ngram-mod,ngram-simple --spec-ngram-mod-n-max 64 --spec-ngram-simple-size-m 8",
            8,
            "share one length",
        ),
    ],
)
def test_a_flag_that_cannot_count_is_named(flags, tokens, note):
    options, (said,) = read_flags(LaunchOptions(raw_flags=("--spec-type", *flags.split())))
    assert (options.ngram_tokens, options.raw_flags) == (tokens, ())
    assert note in said


def test_a_raw_flag_wins_over_the_option():
    assert read("-ncmoe 9", n_cpu_moe=3).n_cpu_moe == 9
    assert read("--spec-type none", draft_model="d.gguf").draft_model is None


def test_a_later_spelling_replaces_an_earlier_one_or_adds_to_its_list():
    flags = "--temp 1 --jinja --lora a --temperature 0.5 --no-jinja --lora b"
    assert " ".join(read(flags).raw_flags) == "--temperature 0.5 --no-jinja --lora a,b"


def test_no_part_of_a_key_is_kept():
    words = [
        "--seed",
        "1",
        "--api-key",
        "one",
        "two",
        "--top-k",
        "2",
        "--api_key=three",
        "-hft",
        "-four",
    ]
    assert without_server_flags(words)[0] == ("--seed", "1", "--top-k", "2")
