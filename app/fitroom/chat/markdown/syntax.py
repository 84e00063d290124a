"""Splits code into lines of coloured spans."""

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

from fitroom.chat.markdown.blocks import Span

if TYPE_CHECKING:
    from pygments.lexer import Lexer

Lexers = Callable[[str], "Lexer | None"]
_MAX_LINE_CHARS = 1000  # some lexers take quadratic time on a minified line
_SYNTAX = (  # the first that matches
    ("Comment.Preproc", "keyword"),
    ("Comment", "comment"),
    ("Keyword.Type", "type"),
    ("Keyword", "keyword"),
    ("Operator.Word", "keyword"),
    ("Literal.String", "string"),
    ("Literal.Number", "number"),
    ("Name.Function", "function"),
    ("Name.Decorator", "function"),
    ("Name.Attribute", "function"),
    ("Name.Tag", "function"),
    ("Name.Class", "type"),
    ("Name.Builtin", "type"),
    ("Generic.Inserted", "string"),
    ("Generic.Deleted", "removed"),
)


def load_lexer(language: str) -> "Lexer | None":
    """Return the lexer for a language, or None if there is none.

    The first call for each language is slow, because it compiles hundreds of patterns.
    """
    from pygments.lexers import get_lexer_by_name
    from pygments.util import ClassNotFound

    try:
        return get_lexer_by_name(language, stripnl=False, startinline=True)
    except ClassNotFound:
        return None


def code_lines(code: str, lexer: "Lexer | None") -> list[tuple[Span, ...]]:
    """Split code into lines of spans, which are coloured if there is a lexer."""
    plain = code.removesuffix("\n").split("\n") if code else []
    if lexer is None or any(len(line) > _MAX_LINE_CHARS for line in plain):
        return [(Span(line),) if line else () for line in plain]
    lines: list[list[Span]] = [[]]
    for _, token, text in lexer.get_tokens_unprocessed("\n".join([*plain, ""])):
        syntax = _syntax(token)
        for number, piece in enumerate(text.split("\n")):
            if number:
                lines.append([])
            if lines[-1] and (lines[-1][-1].syntax == syntax or not piece.strip()):
                last = lines[-1][-1]
                lines[-1][-1] = Span(last.text + piece, syntax=last.syntax)
            elif piece:
                lines[-1].append(Span(piece, syntax=syntax if piece.strip() else ""))
    if ["".join(span.text for span in line) for line in lines[:-1]] != plain:
        return code_lines(code, None)  # a few lexers drop or reorder text
    return [tuple(line) for line in lines[:-1]]


@cache
def _syntax(token: tuple[str, ...]) -> str:
    name = ".".join(token)
    return next((syntax for start, syntax in _SYNTAX if name.startswith(start)), "")
