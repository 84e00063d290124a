"""The whole command that starts llama-server: the model's flags, and those of serving it."""

from pathlib import Path

from fitroom.backends.flags import Flag, group_flags
from fitroom.backends.llama_cpp.builds import CHECKED_BUILD, tag_number
from fitroom.backends.llama_cpp.command import model_arguments, offered
from fitroom.domain.engine import Capabilities
from fitroom.domain.server import Launch
from fitroom.engines.interface import ServeOptions

_TEMPLATE_FLAGS = {"--chat-template", "--chat-template-file", "--no-jinja"}


def server_command(
    launch: Launch, serving: ServeOptions, template: Path | None
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The command, and notices about it. The key is not in it: that goes in the environment."""
    capabilities = launch.engine.capabilities
    raw_flags = {flag.key for flag in group_flags(launch.plan.options.raw_flags)}
    origin, notices = _browser_origin(serving.browser_origins, capabilities)
    wanted: tuple[tuple[object, ...], ...] = (
        (True, "--host", serving.host),
        (True, "--port", serving.port),
        (True, "--alias", serving.alias),
        (True, "--cors-origins", origin),
        (True, "--log-prefix"),
        (True, "--log-timestamps"),
        # Builds since MTP log their buffers at level 4. Before it, that level logs prompts.
        (capabilities.mtp, "--log-verbosity", 4),
        (serving.sleep_seconds, "--sleep-idle-seconds", serving.sleep_seconds),
        (template and _TEMPLATE_FLAGS.isdisjoint(raw_flags), "--chat-template-file", template),
    )
    ours = (Flag(str(name), tuple(map(str, values))) for given, name, *values in wanted if given)
    before = (*offered(ours, capabilities), *group_flags(serving.extra_flags))
    if serving.sleep_seconds and not capabilities.offers("--sleep-idle-seconds"):
        notices += ("This engine cannot sleep when idle, so it keeps its memory.",)
    return (*launch.engine.server, *model_arguments(launch, before)), notices


def _browser_origin(origins: str, capabilities: Capabilities) -> tuple[str, tuple[str, ...]]:
    """One origin: the engine would send a list back whole, which no browser accepts."""
    first, *others = origins.replace(",", " ").split() or ["localhost"]
    # To later builds this word also means refusing other host names, such as Docker's or the LAN's.
    if first == "localhost" and (capabilities.build or 0) > tag_number(CHECKED_BUILD):
        first = "http://localhost"
    notice = f"The engine takes one browser origin, so only {first} is allowed."
    return first, (notice,) if others else ()
