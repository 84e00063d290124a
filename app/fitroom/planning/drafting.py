"""The speculation that a set of options comes to."""

from fitroom.domain.options import LaunchOptions
from fitroom.domain.speculation import LENGTH_OPTIONS, METHODS, MTP, Speculation


def speculation_of(options: LaunchOptions) -> tuple[Speculation, ...]:
    """In the order in which the engine asks them for a draft."""
    names = {*options.speculation, MTP if options.mtp else None}
    return tuple(
        Speculation(
            method,
            getattr(options, LENGTH_OPTIONS[method.drafts_from]) or method.usual_tokens,
            threshold=0.0 if method.drafts_from == "text" else options.mtp_p_min or 0.0,
            file=options.draft_model if method.drafts_from == "file" else None,
        )
        for method in METHODS.values()
        if method.name in names
    )
