"""The whole command that starts llama-server: the model's flags, and those of serving it."""

from pathlib import Path

from fitroom.backends.flags import Flag, group_flags
from fitroom.backends.llama_cpp.command import model_arguments, offered
from fitroom.domain.server import Launch
from fitroom.engines.interface import ServeOptions

_TEMPLATE_FLAGS = {"--chat-template", "--chat-template-file", "--no-jinja"}


def server_command(
    launch: Launch, serving: ServeOptions, template: Path | None
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The command, and notices about it. The key is not in it: that goes in the environment."""
    capabilities = launch.engine.capabilities
    raw_flags = {flag.key for flag in group_flags(launch.plan.options.raw_flags)}
    wanted: tuple[tuple[object, ...], ...] = (
        (True, "--host", serving.host),
        (True, "--port", serving.port),
        (True, "--alias", serving.alias),
        (True, "--cors-origins", serving.browser_origins),
        (True, "--log-prefix"),
        (True, "--log-timestamps"),
        # Builds since MTP log their buffers at level 4. Before it, that level logs prompts.
        (capabilities.mtp, "--log-verbosity", 4),
        (serving.sleep_seconds, "--sleep-idle-seconds", serving.sleep_seconds),
        (template and _TEMPLATE_FLAGS.isdisjoint(raw_flags), "--chat-template-file", template),
    )
    ours = (Flag(str(name), tuple(map(str, values))) for given, name, *values in wanted if given)
    before = (*offered(ours, capabilities), *group_flags(serving.extra_flags))
    notices: tuple[str, ...] = ()
    if serving.sleep_seconds and not capabilities.offers("--sleep-idle-seconds"):
        notices = ("This engine cannot sleep when idle, so it keeps its memory.",)
    return (*launch.engine.server, *model_arguments(launch, before)), notices
