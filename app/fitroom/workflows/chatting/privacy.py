"""Whether what the user writes stays on this computer."""

from fitroom.domain.server import ServerState

_UNSURE = "What you send goes to a server that Fitroom does not run, and may leave this computer."


def privacy_notice(state: ServerState) -> str:
    """Empty while it does stay."""
    if state.launch is None or state.endpoint is None:
        return ""
    engine = state.launch.engine
    if engine.traits.has_own_address:
        from fitroom.transfer.http import leaves_computer

        # An Ollama on this computer passes its cloud models on, to the engine's own address.
        address = state.endpoint.url
        if notice := leaves_computer(address) or leaves_computer(engine.url or address):
            return notice
        # A tunnel or a proxy has a loopback address too.
        return "" if engine.traits.runs_here else _UNSURE
    workers = ", ".join(state.launch.options.rpc)
    return workers and f"What you send leaves this computer: part of the model runs on {workers}."
