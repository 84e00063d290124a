"""Parses a growing text so that the work for a new token does not depend on the text's length.

Only the tail is parsed each time. A block is settled, and never parsed again, once parsing from the
next block (with the lines that open its list, fence or table) gives the same result.
"""

import re
from collections.abc import Callable

from fitroom.chat.markdown.blocks import Block, BlockKind, Span
from fitroom.chat.markdown.parse import Placed
from fitroom.chat.markdown.syntax import Lexers

Parse = Callable[[str, Lexers], list[Placed]]
STEP_CHARS = 1200  # the most new text that one step takes
MAX_TAIL_CHARS = 5000
_CODE_LINES_KEPT = 6  # more text may change how a lexer colours the last few lines
# Matches text without any character that can begin or end markup.
_ONLY_WORDS = re.compile(r"[^\x00-\x1f*_$`~|&<>\[\]\\/:]*")
_SETTLED_WORDS = re.compile(r"\w\W*[^\W\d]{2}")  # a line with these is no longer a bullet or a rule


class BlockStream:
    def __init__(self, parse: Parse, lexers: Lexers) -> None:
        self._parse = parse
        self._lexers = lexers
        self.blocks: list[Block] = []
        self.read_chars = 0
        self._settled = 0  # how many blocks are settled
        self._tail_at = 0
        self._openers: list[str] = []

    def step(self, text: str) -> int:
        """Read more of `text`, and return the index of the first block that may have changed.

        If a lexer is not ready, this raises NotReady and nothing has changed.
        """
        end = min(len(text), self.read_chars + STEP_CHARS)
        if end - self._tail_at <= MAX_TAIL_CHARS and self._add_words(text, end):
            return len(self.blocks) - 1
        lines = text[self._tail_at : end].split("\n")
        placed = self._place(self._openers, lines)
        first = self._settled
        grew_a_line = "\n" in text[self.read_chars : end]
        self.blocks[first:] = [each.block for each in placed]
        self.read_chars = end
        if grew_a_line:
            self._settle(lines, placed, checked=True)
        if first == self._settled and end - self._tail_at > MAX_TAIL_CHARS:
            self._settle(lines, placed, checked=False)
            if first == self._settled:
                self._break_tail(text[self._tail_at : end], placed)
        return first

    def _add_words(self, text: str, end: int) -> bool:
        """Append new text to the last block if it is plain prose, and return whether it was.

        Most tokens only lengthen prose, and then there is no need to parse.
        """
        block = self.blocks[-1] if len(self.blocks) > self._settled else None
        if block is None or block.kind is not BlockKind.TEXT or not block.spans:
            return False
        *earlier, last = block.spans
        read = text[self._tail_at : self.read_chars].rstrip(" ")
        if last != Span(last.text) or not read.endswith(last.text) or "](" in read:
            return False
        words = text[self._tail_at + len(read) - len(last.text) : end].rstrip(" ")
        if words[-1].isspace() or not (
            _ONLY_WORDS.fullmatch(words) and _SETTLED_WORDS.search(last.text)
        ):
            return False
        self.blocks[-1] = block._replace(spans=(*earlier, Span(words)))
        self.read_chars = end
        return True

    def _place(self, openers: list[str], lines: list[str]) -> list[Placed]:
        # A lone carriage return would end a line for the parser, but not for us.
        source = "\n".join([*openers, *lines]).replace("\r\n", "\n").replace("\r", " ")
        return [each for each in self._parse(source, self._lexers) if each.line >= len(openers)]

    def _settle(self, lines: list[str], placed: list[Placed], checked: bool) -> None:
        """Settle the blocks before the last one that starts a line.

        If `checked`, do so only when parsing from that block gives the same result.
        """
        offset = len(self._openers)
        index = self._last_start(placed, offset + len(lines) - 1)
        if index is None:
            return
        cut = placed[index]
        source = [*self._openers, *lines]
        openers = self._openers_of(cut, source)
        rest = source[cut.line :]
        again = [each.block for each in self._place(openers, rest)]
        if checked and again != [each.block for each in placed[index:]]:
            return
        self._tail_at += sum(len(line) + 1 for line in source[offset : cut.line])
        self._openers = openers
        self._settled += index
        self.blocks[self._settled :] = again

    @staticmethod
    def _last_start(placed: list[Placed], unfinished_line: int) -> int | None:
        """Find the last block that starts a line and cannot become part of the one before it."""
        for index in range(len(placed) - 1, 0, -1):
            block, line, _ = placed[index]
            kept = _CODE_LINES_KEPT if block.kind is BlockKind.CODE else 0
            starts_line = line > placed[index - 1].line and block.kind is not BlockKind.CODE_END
            if starts_line and line + kept < unfinished_line:
                return index
        return None

    @staticmethod
    def _openers_of(cut: Placed, source: list[str]) -> list[str]:
        openers = [source[number] for number in cut.openers]
        # After a list item's first line, a paragraph needs a gap to be one of its own.
        in_leaf = cut.block.kind in (BlockKind.CODE, BlockKind.TABLE_ROW)
        return openers if in_leaf or not openers else [*openers, ""]

    def _break_tail(self, tail: str, placed: list[Placed]) -> None:
        """Split a very long paragraph or line at a line's or word's end, and start anew there."""
        gaps = (tail.rfind(gap, len(tail) // 2) for gap in ("\n", " "))
        end = next((at + 1 for at in gaps if at >= 0), len(tail))
        lines = tail[:end].removesuffix("\n").split("\n")
        placed = self._place(self._openers, lines)
        source = [*self._openers, *lines]
        openers: list[str] = []
        last = placed[-1] if len(placed) > 1 else None
        if (
            last
            and last.block.kind is BlockKind.CODE_END
            and not "".join(source[last.line :]).strip()
        ):
            placed.pop()  # the fence is still open
            if placed[-1].block.kind is BlockKind.CODE:
                openers = self._openers_of(placed[-1], source)
        self.blocks[self._settled :] = [each.block for each in placed]
        if placed and tail[end - 1] != "\n":
            self.blocks[-1] = self.blocks[-1]._replace(runs_on=True)
        self._settled = len(self.blocks)
        self._openers = openers
        self._tail_at += end
        self.read_chars = self._tail_at
