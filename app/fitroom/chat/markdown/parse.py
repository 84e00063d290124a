"""Parses Markdown into blocks, and records for each block how to resume parsing from it."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, paragraph
from markdown_it.token import Token

from fitroom.chat.markdown.blocks import Block, BlockKind, Cell, Span, Style
from fitroom.chat.markdown.inline import LINE_BREAK, cell_spans, is_web_link, spans_of
from fitroom.chat.markdown.rules import emphasis_rule, fence_rule, math_rules, path_rule, table_rule
from fitroom.chat.markdown.syntax import Lexers, code_lines

MAX_COLUMNS = 24
_MAX_DEPTH = 24
_BULLETS = "•◦▪"
_BOXES = {"[ ] ": "☐", "[x] ": "☑", "[X] ": "☑"}


class Placed(NamedTuple):
    block: Block
    line: int  # where it starts in the source
    openers: tuple[int, ...]  # the earlier lines that open the lists, fence or table around it


@cache
def _parser() -> MarkdownIt:
    parser = MarkdownIt("commonmark", {"html": False, "maxNesting": 40})
    parser.enable(["table", "strikethrough"]).use(math_rules)
    rules = parser.block.ruler
    rules.at("table", table_rule, {"alt": ["paragraph"]})
    rules.at("fence", fence_rule, {"alt": ["paragraph", "blockquote", "list"]})
    rules.before("table", "too_deep", _too_deep)
    parser.inline.ruler.before("strikethrough", "joined_emphasis", emphasis_rule)
    parser.inline.ruler.before("escape", "path", path_rule)
    # A definition would change text that is already on the screen, far above it.
    parser.disable("reference")
    parser.validateLink = is_web_link  # type: ignore[method-assign, assignment]
    return parser


def _too_deep(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Treat deeply nested text as a paragraph. At its own limit, the parser would drop it."""
    return state.level >= _MAX_DEPTH and paragraph(state, start, end, silent)


def parse_markdown(source: str, lexers: Lexers) -> list[Placed]:
    return _Flattener(lexers).run(_parser().parse(source))


class _Flattener:
    """Turns markdown-it's nested tokens into a flat list of blocks."""

    def __init__(self, lexers: Lexers) -> None:
        self._lexers = lexers
        self._placed: list[Placed] = []
        self._items: list[int] = []  # the first line of each open list item
        self._quotes = 0
        self._marker = ""
        self._table_line = 0

    def run(self, tokens: list[Token]) -> list[Placed]:
        rest = iter(tokens)
        for token in rest:
            line = token.map[0] if token.map else 0
            if token.type == "tr_open":
                self._row(line, rest)
            elif token.type in ("paragraph_open", "heading_open"):
                self._paragraph(line, token, spans_of(next(rest).children))
            elif token.nesting:
                self._container(line, token)
            else:
                self._leaf(line, token)
        return self._placed

    def _add(self, line: int, block: Block, *openers: int) -> None:
        if self._marker and block.kind not in (BlockKind.TEXT, BlockKind.HEADING):
            self._add(line, Block(BlockKind.TEXT))
        if self._items or self._quotes:
            block = block._replace(
                indent=len(self._items), quotes=self._quotes, marker=self._marker
            )
        self._marker = ""
        earlier = tuple(dict.fromkeys(n for n in (*self._items, *openers) if n < line))
        self._placed.append(Placed(block, line, earlier))

    def _container(self, line: int, token: Token) -> None:
        if token.tag == "blockquote":
            self._quotes += token.nesting
        elif token.tag == "table":
            self._table_line = line
        elif token.type == "list_item_open":
            if self._marker:
                self._add(line, Block(BlockKind.TEXT))
            bullet = _BULLETS[len(self._items) % len(_BULLETS)]
            self._marker = f"{token.info}." if token.info else bullet
            self._items.append(line)
        elif token.type == "list_item_close":
            if self._marker:
                self._add(self._items[-1], Block(BlockKind.TEXT))
            self._items.pop()

    def _paragraph(self, line: int, token: Token, spans: tuple[Span, ...]) -> None:
        if token.type == "heading_open":
            self._add(line, Block(BlockKind.HEADING, spans, level=int(token.tag[1])))
            return
        box = _BOXES.get(spans[0].text[:4]) if spans else None
        if self._marker and box:
            self._marker = box
            spans = (spans[0]._replace(text=spans[0].text[4:]), *spans[1:])
        self._add(line, Block(BlockKind.TEXT, spans))

    def _leaf(self, line: int, token: Token) -> None:
        if token.type == "hr":
            self._add(line, Block(BlockKind.RULE))
        elif token.type == "math_block":
            self._add(
                line, Block(BlockKind.MATH, (Span(token.content, Style.MATH | Style.DISPLAY),))
            )
        elif token.type == "open_math":
            self._add(line, Block(BlockKind.TEXT, (Span(token.content.replace("\n", LINE_BREAK)),)))
        else:
            self._code(line, token)

    def _code(self, line: int, token: Token) -> None:
        language = next(iter(token.info.split()), "")[:24]
        self._add(line, Block(BlockKind.CODE_START, (Span(token.info),)))
        # Before the first line of code, the language's name may be only half written.
        lexer = self._lexers(language.lower()) if language and token.content else None
        fence = (line,) if token.type == "fence" else ()
        lines = code_lines(token.content, lexer)
        needs = token.meta.get("needs", {})
        for number, spans in enumerate(lines, line + len(fence)):
            self._add(number, Block(BlockKind.CODE, spans), *fence, *needs.get(number, ()))
        self._add(line + len(fence) + len(lines), Block(BlockKind.CODE_END), *fence)

    def _row(self, line: int, rest: Iterator[Token]) -> None:
        cells = []
        while (cell := next(rest)).type != "tr_close":
            cells.append(Cell(cell_spans(cell.children), cell.info))
        kind = BlockKind.TABLE_HEAD if line == self._table_line else BlockKind.TABLE_ROW
        block = Block(kind, cells=tuple(cells))
        if len(cells) > MAX_COLUMNS:  # too narrow to read as columns
            block = Block(BlockKind.TEXT, tuple(s for c in cells for s in (*c.spans, Span(" | "))))
        self._add(line, block, self._table_line, self._table_line + 1)
