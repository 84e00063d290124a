"""Programs written against the release, commit 2637126, keep working."""

import json
from pathlib import Path

from tests.released.surface import json_keys, parameters

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_bytes())


def test_every_command_and_option_is_still_there():
    today = parameters()
    for name, released in RELEASED["parameters"].items():
        assert set(released["options"]) <= set(today[name]["options"]), name
        arguments = today[name]["arguments"]
        assert [count for count, _ in arguments] == [count for count, _ in released["arguments"]]
        pairs = zip(arguments, released["arguments"], strict=True)
        assert not any(required and not was_required for (_, required), (_, was_required) in pairs)


def test_every_json_key_is_still_there_with_its_type(tiny, llama_server):
    today = json_keys(tiny, llama_server)
    for name, released in RELEASED["json"].items():
        for path, kind in released.items():
            if _depends_on_this_machine(path, today[name]):
                continue
            assert path in today[name], f"{name}: {path}"
            assert None in (kind, today[name][path]) or kind == today[name][path], f"{name}: {path}"


def _depends_on_this_machine(path, today):
    """Lists of sentences, and of what was found here, can be empty."""
    words = ("notes[]", "warnings[]", "bottlenecks[]", "vector[]", "stale_reasons[]")
    return path.endswith(words) and path.removesuffix("[]") in today
