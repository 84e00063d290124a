"""Whether what the user writes stays on this computer."""

from fitroom.domain.engine import Kind
from fitroom.domain.server import ServerState

_UNSURE = "What you send goes to a server that Fitroom does not run, and may leave this computer."


def privacy_notice(state: ServerState) -> str:
    """Empty while it does stay."""
    if state.launch is None or state.endpoint is None:
        return ""
    engine = state.launch.engine
    if engine.kind in (Kind.REMOTE, Kind.OLLAMA):
        from fitroom.backends.remote.server import leaves_computer

        # An Ollama on this computer passes its cloud models on, to the engine's own address.
        address = state.endpoint.url
        if notice := leaves_computer(address) or leaves_computer(engine.url or address):
            return notice
        # A tunnel or a proxy has a loopback address too.
        return _UNSURE if engine.kind is Kind.REMOTE else ""
    workers = ", ".join(state.launch.options.rpc)
    return workers and f"What you send leaves this computer: part of the model runs on {workers}."
