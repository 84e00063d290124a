from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fitroom.core.errors import FitroomError
from fitroom.core.options import OPTIONS, LaunchOptions
from fitroom.launch.profiles.profile import Card, Hardware, Origin, Profile
from fitroom.tuning.profiles.toml_file import read_profile, write_profile

HARDWARE = Hardware("Ryzen 5", 49152, (Card("RTX 3060", 12288),))


def test_a_profile_survives_the_file():
    options = LaunchOptions(engine="C:\\llama\\llama-server.exe", raw_flags=("--x", '{"a": "张"}'))
    profile = Profile('Fast "one"', options, Origin("o/r:Q4", "q.gguf", 1, HARDWARE), note="a\nb")
    file = read_profile(write_profile(profile), "p.toml")
    assert (file.name, file.model, file.note) == (profile.name, "o/r:Q4", "a\nb")
    assert (file.options, file.hardware) == (options, HARDWARE)


def test_a_file_copied_from_a_forum_is_read():
    assert read_profile("```toml\nmtp\u00a0= 2\n```\n", "p.toml").options == LaunchOptions(mtp=2)


def test_a_hand_written_file_may_be_loose():
    text = (
        'CTX = "32K"\n[Settings]\nn-cpu-moe = "all"\nKV = "Q8_0"\nmtp = "off"\nflags = "--temp 1"'
    )
    assert read_profile(text, "p.toml").options == LaunchOptions(
        context=32768, n_cpu_moe=999, kv="q8_0", mtp=0, raw_flags=("--temp", "1")
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('name = "a"\n[settings]\n# mtp = 2\nmtp = 99', "line 4, mtp: use auto, off, or a whole"),
        ("[settings]\n\ncontxt = 1", "line 3, contxt: there is no such key. Did you mean context?"),
        ("[settings]\nkv = q8_0", "line 2, kv: this is not TOML"),
        ("[settings]\nthreads = 4\nthreads = 5\n", "line 3, threads: this is not TOML"),
        ("[settings]\nthreads = true", "line 2, threads: use"),
        ("[settings]\nubatch = 1.5", "line 2, ubatch: use"),
        ("[settings]\nmtp_p_min = nan", "line 2, mtp_p_min: use"),
        ("\nsettings = { slots = 0 }", "line 2, slots: use"),
        ('[settings]\nraw_flags = ["rm", "-rf"]', "line 2, raw_flags: flags start with a dash"),
        ("[settings]\nraw_flags = [[1]]", "line 2, raw_flags: use a list"),
        ('[machine]\ncpu = "x"\nmtp = 2', "line 3, mtp: move it up"),
        ("[machine]\ngpus = [1]", "line 2, gpus: use a list such as"),
        ("\n[setings]\nmtp = 2", "line 2, setings: there is no such key"),
        ("format = 2\nnew = 1", "line 1, format: this Fitroom reads format 1"),
        ('name = "Automatic"', "line 1, name:"),
        ("# nothing", "p.toml is empty"),
        pytest.param("a = " + "[" * 20_000, "nested too deeply", id="deep"),
    ],
)
def test_a_wrong_file_names_the_line_and_the_key(text, message):
    with pytest.raises(FitroomError) as raised:
        read_profile(text, "p.toml")
    assert message in raised.value.message


@given(
    st.sampled_from([*OPTIONS, "name", "machine", "settings", "format"]),
    st.sampled_from(
        ["1", "-1", "1e999", "inf", '""', "[]", "[{}]", "{}", "true", "2020-01-01", "'"]
    ),
)
def test_no_value_breaks_the_reader(key, value):
    with suppress(FitroomError):
        assert isinstance(read_profile(f"{key} = {value}", "p.toml").options, LaunchOptions)
