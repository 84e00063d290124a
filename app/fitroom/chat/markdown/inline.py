"""Turns the inside of a paragraph into spans."""

import re
from collections.abc import Iterator, Sequence
from urllib.parse import urlsplit

from markdown_it.token import Token

from fitroom.chat.markdown.blocks import Span, Style

LINE_BREAK = "\u2028"
_BREAK_TAG = re.compile(r" *</?br\s*/?> *", re.IGNORECASE)
_TOGGLES = {"strong": Style.BOLD, "em": Style.ITALIC, "s": Style.STRUCK}
_BARE_ADDRESS = re.compile(r"(https?://[!#-&(-;=?-_a-z~]*[\w/=#])", re.ASCII)


def is_web_link(address: str) -> bool:
    """Return whether an address is an http or https link that is safe to make clickable.

    A name before an @ makes an address look like another site's, so such an address stays text.
    """
    try:
        parts = urlsplit(address)
    except ValueError:
        return False
    return parts.scheme in ("http", "https") and bool(parts.hostname) and "@" not in parts.netloc


def spans_of(tokens: Sequence[Token] | None) -> tuple[Span, ...]:
    return tuple(span for span in _spans(tokens or ()) if span.text)


def cell_spans(tokens: Sequence[Token] | None) -> tuple[Span, ...]:
    """Return a table cell's spans, with <br> as a line break, since a cell has no other kind."""
    spans = []
    for span in spans_of(tokens):
        if not span.style & (Style.CODE | Style.MATH):
            span = span._replace(text=_BREAK_TAG.sub(LINE_BREAK, span.text))
        spans.append(span)
    return tuple(spans)


def _title(token: Token, form: str) -> str:
    title = token.attrGet("title")
    return form.format(title) if title else ""


def _spans(tokens: Sequence[Token]) -> Iterator[Span]:
    style = Style.PLAIN
    link = ""
    title = ""
    for token in tokens:
        if token.type == "text" and not link and "://" in token.content:
            for number, piece in enumerate(_BARE_ADDRESS.split(token.content)):
                yield Span(piece, style, piece if number % 2 and is_web_link(piece) else "")
        elif token.tag in _TOGGLES:
            toggle = _TOGGLES[token.tag]
            style = style | toggle if token.nesting > 0 else style & ~toggle
        elif token.tag == "a":
            yield Span(title, style)
            link = str(token.attrGet("href") or "")
            title = _title(token, " ({})")
        elif token.tag == "br":
            yield Span(LINE_BREAK)
        elif token.type == "image":
            yield Span(f"![{token.content}]({token.attrGet('src')}{_title(token, ' {}')})", style)
        elif token.type == "math":
            yield Span(token.content, Style.MATH | Style.DISPLAY if token.block else Style.MATH)
        else:
            yield Span(token.content, style | Style.CODE if token.tag == "code" else style, link)
