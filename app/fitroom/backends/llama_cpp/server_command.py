"""The whole command that starts llama-server: the model's flags, and those of serving it."""

from pathlib import Path

from fitroom.backends.flags import Flag, group_flags
from fitroom.backends.llama_cpp.command import model_arguments, offered
from fitroom.domain.server import Launch
from fitroom.engines.interface import ServeOptions

_TEMPLATE_FLAGS = {"--chat-template", "--chat-template-file", "--no-jinja"}


def server_command(launch: Launch, serving: ServeOptions, template: Path | None) -> tuple[str, ...]:
    """The key is not in it: that goes in the environment."""
    capabilities = launch.engine.capabilities
    raw_flags = {flag.key for flag in group_flags(launch.plan.options.raw_flags)}
    wanted: tuple[tuple[object, ...], ...] = (
        (True, "--host", serving.host),
        (True, "--port", serving.port),
        (True, "--alias", serving.alias),
        (True, "--log-prefix"),
        (True, "--log-timestamps"),
        # Builds since MTP log their buffers at level 4. Before it, that level logs prompts.
        (capabilities.mtp, "--log-verbosity", 4),
        (serving.prompts, "--slot-save-path", serving.prompts and serving.prompts.path),
        (template and _TEMPLATE_FLAGS.isdisjoint(raw_flags), "--chat-template-file", template),
    )
    ours = (Flag(str(name), tuple(map(str, values))) for given, name, *values in wanted if given)
    before = (*offered(ours, capabilities), *group_flags(serving.extra_flags))
    return (*launch.engine.server, *model_arguments(launch, before))
