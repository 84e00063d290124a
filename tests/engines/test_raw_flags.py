import pytest

from fitroom.backends.llama_cpp.raw_flags import absorb_flags
from fitroom.domain.options import LaunchOptions


@pytest.mark.parametrize(
    ("flags", "wishes"),
    [
        ("-c 65536 -np 2", LaunchOptions(context=32768, slots=2)),
        ("--ctx_size=8192 -c 4096", LaunchOptions(context=4096)),
        ("-c 8192 -np 2 -kvu", LaunchOptions(context=8192, slots=2, raw_flags=("-kvu",))),
        ("-ctk q8_0 -ctv q8_0 -ub 2048 -t 6", LaunchOptions(kv="q8_0", ubatch=2048, threads=6)),
        (
            "-ngl all -ncmoe 23 -ts 3,1",
            LaunchOptions(gpu_layers=999, n_cpu_moe=23, tensor_split=(3, 1)),
        ),
        ("-ot .ffn_.*_exps.=CPU", LaunchOptions(n_cpu_moe=999)),
        ("--cpu-moe --no-mmap --mlock", LaunchOptions(n_cpu_moe=999, load_mode="mlock")),
        ("--spec-type draft-mtp --spec-draft-p-min 0.5", LaunchOptions(mtp=3, mtp_p_min=0.5)),
        ("--spec-type none", LaunchOptions(mtp=0)),
    ],
)
def test_recognised_flags_become_wishes(flags, options):
    assert absorb_flags(LaunchOptions(raw_flags=tuple(flags.split()))) == options


@pytest.mark.parametrize(
    "flags",
    [
        "-ctk q8_0 -ctv q4_0",
        "-c 0 -t -1 --temp 0.6",
        "-ub many",
        "-ot blk.[0-9].ffn_.*_exps.=CPU",
        "--spec-type ngram-mod --spec-draft-n-max 24",
        "-md draft.gguf --spec-draft-n-max 8",
        "--threads",
    ],
)
def test_the_rest_is_left_for_the_engine(flags):
    options = LaunchOptions(raw_flags=tuple(flags.split()))
    assert absorb_flags(options) == options


def test_a_raw_flag_wins_over_the_wish():
    assert absorb_flags(LaunchOptions(n_cpu_moe=3, raw_flags=("-ncmoe", "9"))).n_cpu_moe == 9
