"""The whole command that starts llama-server: the model's flags, and those of serving it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fitroom.backends.llama_cpp.command import model_arguments
from fitroom.domain.server import Launch
from fitroom.engines.interface import ServeOptions

# Raw flags that would move the server from its address, or put its key where others can read it.
_OURS = {
    "--host": "set the address with --host before the --, or on the Server page",
    "--port": "set the port with --port before the --, or in Settings",
    "--api-key": "other users could read it there; set the key in Settings",
    "--api-key-file": "set the key in Settings",
    "--api-prefix": "clients expect the routes at the root",
    "--ssl-key-file": "put a reverse proxy in front for TLS",
    "--ssl-cert-file": "put a reverse proxy in front for TLS",
}
_TEMPLATE_FLAGS = {"--chat-template", "--chat-template-file", "--no-jinja"}


def without_our_flags(raw_flags: Sequence[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The raw flags that may be passed on, and a notice for each of the others."""
    kept, notices = [], []
    words = iter(raw_flags)
    for word in words:
        flag, joined, _ = word.partition("=")
        if (flag := flag.replace("_", "-")) not in _OURS:
            kept.append(word)
            continue
        notices.append(f"The raw flag {flag} was left out: {_OURS[flag]}.")
        if not joined:
            next(words, None)
    return tuple(kept), tuple(notices)


def server_command(
    launch: Launch, serving: ServeOptions, template: Path | None
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The command, and notices about it. The key is not in it: that goes in the environment."""
    capabilities = launch.engine.capabilities
    raw_flags, notices = without_our_flags(launch.plan.raw_flags)
    argv = [*launch.engine.server, "--host", serving.host, "--port", str(serving.port)]
    wanted: tuple[tuple[object, ...], ...] = (
        (True, "--alias", serving.alias),
        (True, "--cors-origins", serving.browser_origins),
        (True, "--log-prefix"),
        (True, "--log-timestamps"),
        # Builds since MTP log their buffers at level 4. Before it, that level logs prompts.
        (capabilities.mtp, "--log-verbosity", 4),
        (serving.sleep_seconds, "--sleep-idle-seconds", serving.sleep_seconds),
        (template and _TEMPLATE_FLAGS.isdisjoint(raw_flags), "--chat-template-file", template),
    )
    for condition, flag, *values in wanted:
        if condition and capabilities.offers(str(flag)):
            argv += map(str, (flag, *values))
    if serving.sleep_seconds and not capabilities.offers("--sleep-idle-seconds"):
        notices += ("This engine cannot sleep when idle, so it keeps its memory.",)
    argv += model_arguments(replace(launch, plan=replace(launch.plan, raw_flags=raw_flags)))
    return (*argv, *serving.extra_flags), notices
