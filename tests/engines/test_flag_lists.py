"""Our lists of flags and variables, against the help of each real engine."""

import re
import subprocess

import pytest

from fitroom.engines.flags import SERVER_FLAGS
from fitroom.engines.llama_cpp.flag_kinds import (
    OTHER_MODEL,
    PASSED_ON,
    PRINTS,
    UNCOUNTED,
    spellings,
    value_kinds,
)
from fitroom.engines.llama_cpp.flag_names import flag_of_variable
from fitroom.engines.llama_cpp.probe import read_options
from fitroom.engines.llama_cpp.raw_flags import OPTION_FLAGS

LISTS = (OPTION_FLAGS, PASSED_ON, UNCOUNTED, OTHER_MODEL, PRINTS, SERVER_FLAGS)


@pytest.fixture(scope="module", params=["llama_server", "b9222", "b8646"])
def paragraphs(request):
    """Each spelling that the engine offers, with its part of the help."""
    program = request.getfixturevalue(request.param)
    done = subprocess.run([program, "--help"], capture_output=True, text=True, check=True)
    offered = read_options(done.stdout)
    assert len(offered) > 250
    return offered


def test_every_flag_is_in_exactly_one_list(paragraphs):
    assert not [name for name in paragraphs if sum(name in names for names in LISTS) != 1]


def test_spellings_are_grouped_as_in_the_help(paragraphs):
    for name, paragraph in paragraphs.items():
        theirs = {other for other in paragraphs if paragraphs[other] is paragraph}
        ours = set(spellings(name)) & paragraphs.keys()
        # One build lists the old and the new name of its web page's flags apart.
        assert ours == theirs or (theirs < ours and any("webui" in other for other in ours)), name


def test_a_flag_takes_a_value_if_the_help_shows_one(paragraphs):
    for name, paragraph in paragraphs.items():
        shows_value = re.match(r"(?:-[\w.-]+, +)*-[\w.-]+( \S)?", paragraph)[1]
        assert bool(value_kinds(name)) == bool(shows_value), name


def test_every_variable_leads_to_its_flag(paragraphs):
    for paragraph in set(paragraphs.values()):
        for variable in re.findall(r"\(env: (\w+)\)", paragraph):
            names = spellings(flag_of_variable(variable))
            assert paragraph in map(paragraphs.get, names), variable
