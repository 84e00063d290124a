"""Whether what the user writes stays on this computer."""

from fitroom.domain.engine import Kind
from fitroom.domain.server import ServerState


def privacy_notice(state: ServerState) -> str:
    """Empty while it does stay."""
    if state.launch is None or state.endpoint is None:
        return ""
    if state.launch.engine.kind is Kind.REMOTE:
        from fitroom.engines.remote import leaves_computer

        # A tunnel or a proxy has a loopback address too.
        unsure = (
            "What you send goes to a server that Fitroom does not run, and may leave this computer."
        )
        return leaves_computer(state.endpoint.url) or unsure
    workers = ", ".join(state.launch.wishes.rpc)
    return workers and f"What you send leaves this computer: part of the model runs on {workers}."
