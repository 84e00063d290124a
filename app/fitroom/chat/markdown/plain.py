"""Parses the user's own text, which is shown as it was typed, except for code in backticks."""

import re

from fitroom.chat.markdown.blocks import Block, BlockKind, Span, Style
from fitroom.chat.markdown.parse import Placed, parse_markdown
from fitroom.chat.markdown.rules import FENCE
from fitroom.chat.markdown.syntax import Lexers

_CODE = re.compile(r"(?<!`)`([^`]+)`(?!`)")


def parse_plain(source: str, lexers: Lexers) -> list[Placed]:
    lines = source.split("\n")
    number = 0
    placed: list[Placed] = []
    while number < len(lines):
        if not FENCE.fullmatch(lines[number].strip()):
            pieces = enumerate(_CODE.split(lines[number]))
            spans = tuple(Span(text, Style.CODE if n % 2 else Style.PLAIN) for n, text in pieces)
            placed.append(Placed(Block(BlockKind.LINE, spans), number, ()))
            number += 1
            continue
        rest = "\n".join([lines[number].strip(), *lines[number + 1 :]])
        for block, line, openers in parse_markdown(rest, lexers):
            placed.append(Placed(block, number + line, tuple(number + n for n in openers)))
            if block.kind is BlockKind.CODE_END:
                break
        number = placed[-1].line + 1
    return placed
