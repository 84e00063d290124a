"""Rewrites an Excel workbook so that its cells say all that its sheets show."""

import re

from fitroom.chat.documents.package import (
    Element,
    Look,
    Package,
    attribute,
    like,
    named,
    replace_element,
    text_of,
)

_HIDDEN = re.compile(rb"""<(\w+:)?(row|col) [^>]*hidden=["'](1|true)""")
_CELL_WITH_VALUE = re.compile(rb"<(\w+:)?(v|is|f)[ >]")
# A formula that no value follows: programs that write workbooks often cannot calculate them.
_TO_REWRITE = re.compile(rb"</(\w+:)?f>(?!\s*<(\w+:)?v( [^>]*)?>[^<])|vertAlign|rFont")
HIDDEN_CELLS = "hidden rows and columns"
HIDDEN_SHEETS = "hidden sheets"


def prepare_excel(package: Package) -> None:
    package.unit = "sheet"
    main = package.first_related("", "officeDocument") or "xl/workbook.xml"
    files = package.related(main)
    strings = package.first_related(main, "sharedStrings")
    if strings and _TO_REWRITE.search(package.archive.read(strings)):
        _rewrite_runs(package, package.tree(strings))
    for sheet in named(package.tree(main), "sheet"):
        if sheet.get("state", "visible") == "visible":
            _prepare_sheet(package, sheet.get("name", ""), files[attribute(sheet, "id")])
        else:
            package.leave_out(HIDDEN_SHEETS)
    package.texts.clear()  # The shared strings include those of hidden cells.


def _prepare_sheet(package: Package, title: str, name: str) -> None:
    # A sheet can have a million cells, so it is parsed only if it needs a change.
    data = package.archive.read(name)
    if _HIDDEN.search(data):
        package.leave_out(HIDDEN_CELLS)
    if _TO_REWRITE.search(data):
        _rewrite_runs(package, package.tree(name))
        _show_formulas(package.tree(name))
    if _CELL_WITH_VALUE.search(data):
        package.labels.append(title)
    lines = []
    # Excel keeps each thread of comments in the older form too.
    for each in named(package.tree(package.first_related(name, "comments")), "comment"):
        lines.append(f"[Comment on {each.get('ref')}: {_words(each)}]")
    drawing = package.tree(package.first_related(name, "drawing"))
    for box in named(drawing, "txBody"):
        text = " ".join(map(_words, named(box, "p"))).strip()
        if text:
            lines.append(f"[Text box: {text}]")
    package.endings[title] = lines
    if named(drawing, "pic"):
        package.leave_out("pictures")
    if named(drawing, "graphicFrame"):
        package.leave_out("charts")
    if package.related(name, "oleObject") or package.related(name, "package"):
        package.leave_out("embedded objects")


def _rewrite_runs(package: Package, root: Element) -> None:
    for run in named(root, "r"):
        position = attribute(run.find("{*}rPr/{*}vertAlign"), "val")
        look = Look(font=attribute(run.find("{*}rPr/{*}rFont"), "val"))
        look = look.shifted({"superscript": 1, "subscript": -1}.get(position, 0))
        for text in run.iterfind("{*}t"):
            text.text = package.shown(text.text, look)


def _show_formulas(sheet: Element) -> None:
    """Show a formula that was never calculated, in the place of an empty cell."""
    for cell in named(sheet, "c"):
        formula = cell.findtext("{*}f")
        is_empty_text = cell.get("t") == "str"
        if formula and not cell.findtext("{*}v") and not is_empty_text:
            for child in list(cell):
                replace_element(child)
            cell.set("t", "str")
            cell.append(like(cell, "v", f"={formula}"))


def _words(element: Element) -> str:
    return " ".join("".join(map(text_of, named(element, "t"))).split())
