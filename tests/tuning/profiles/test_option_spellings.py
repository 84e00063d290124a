"""Every option reads alike on the command line, in a profile file and in the form."""

import json

import click
import pytest

from fitroom.cli.options import launch_options
from fitroom.core.errors import FitroomError
from fitroom.core.option_types import Count, OneOf, Switch
from fitroom.core.options import OPTIONS, LaunchOptions
from fitroom.launch.profiles.profile import Hardware, Origin, Profile
from fitroom.tuning.profiles.toml_file import parse_setting, read_profile, write_profile

REFUSED = "refused"
ORIGIN = Origin("o/r:Q4", "q.gguf", 1, Hardware("Ryzen 5", 49152))
TEXTS = (
    *("auto", "AUTO", "all", "off", "max", "32K", "5000", "-1", "0", "1.5", "0,5", "nan", "3,1"),
    *("1e308,1e308", "CUDA0,CUDA1", "exps=CPU", "ngram-mod", "C:\\张 三\\a.gguf"),
)


@click.command()
@launch_options
def command(given):
    click.get_current_context().obj.update(given)


def on_the_command_line(*words):
    given = {}
    command.main(words, obj=given, standalone_mode=False)
    return LaunchOptions(**given)


def in_a_file(name, value):
    return read_profile(f"{name} = {json.dumps(value, ensure_ascii=False)}", "p.toml").options


def in_the_form(key, text):
    return LaunchOptions(**{key: parse_setting(key, text)})


def outcome(read, *arguments):
    try:
        return read(*arguments)
    except (click.BadParameter, FitroomError, ValueError):
        return REFUSED


def texts_for(option):
    texts = [*TEXTS, *option.suggestions]
    if isinstance(kind := option.type, Count):
        texts += map(str, (kind.lowest - 1, kind.lowest, kind.highest, kind.highest + 1))
    return [*texts, *map(str.upper, kind.choices)] if isinstance(kind, OneOf) else texts


def assert_survives(key, options):
    exported = write_profile(Profile("P", options, ORIGIN))
    assert read_profile(exported, "p.toml").options == options
    assert in_the_form(key, OPTIONS[key].show(getattr(options, key))) == options


@pytest.mark.parametrize("key", [key for key in OPTIONS if key != "raw_flags"])
def test_an_option_has_the_same_spellings_and_limits_everywhere(key):
    option, accepted = OPTIONS[key], set()
    for name in (key, *option.aliases):
        flag = name.replace("_", "-")
        if isinstance(option.type, Switch):
            cases = {"on": f"--{flag}", "off": f"--no-{flag}"}
        else:
            cases = {text: f"--{flag}={text}" for text in texts_for(option)}
        for text, word in cases.items():
            options = outcome(in_the_form, key, text)
            assert outcome(on_the_command_line, word) == options, word
            assert outcome(in_a_file, name, text) == options, word
            if options != REFUSED:
                assert_survives(key, options)
                accepted.add(options)
    assert len(accepted) > 1
