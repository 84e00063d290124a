"""What was read from a file or a folder: its text in order, and what was left out."""

from dataclasses import dataclass, field
from typing import Literal

Unit = Literal["page", "slide", "sheet", "chapter", "file"]


@dataclass(frozen=True)
class Part:
    """A page, a slide, a sheet, a file of a folder, or the whole of a file that has no pages."""

    text: str = field(repr=False)
    file: str  # in a folder, the path from that folder
    page: int | None = None  # the number of a page or a slide, counted from 1
    label: str = ""  # the name of a sheet, or the title of a chapter


@dataclass(frozen=True)
class Scan:
    """A page that has no text to read, as a JPEG."""

    page: int
    data: bytes = field(repr=False)
    size: tuple[int, int]  # in pixels


@dataclass(frozen=True)
class Document:
    name: str
    parts: tuple[Part, ...]  # a page without text has no part
    unit: Unit | None = None  # what a part is
    left_out: tuple[str, ...] = ()  # a sentence for each thing that the parts and the scans lack
    scans: tuple[Scan, ...] = ()
    encoding: str | None = None  # the encoding that a text file was read with, unless it was UTF-8
    original: bytes | None = field(default=None, repr=False)  # that file's bytes

    @property
    def text(self) -> str:
        """What a model is given: what is left out, and then each part under its heading."""
        texts = (f"{self.heading(part)}\n{part.text}" for part in self.parts)
        is_one_page = self.unit == "page" and [part.page for part in self.parts] == [1]
        if self.unit is None or (is_one_page and not self.scans):
            texts = (part.text for part in self.parts)
        return "\n\n".join((*self.left_out, *texts))

    def heading(self, part: Part) -> str:
        """Return the line that tells a model where a part starts, such as "==> Page 3 <=="."""
        if self.unit == "file":
            return f"==> {part.file} <=="
        title = (self.unit or "part").capitalize()
        if part.page is not None:
            title += f" {part.page}"
        if part.label:
            title += f": {part.label}"
        return f"==> {title} <=="
