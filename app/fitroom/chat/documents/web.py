"""Rewrites the chapters of an EPUB so that their text says all that they show.

The library reads HTML only as such a chapter, so a web page is made into a book of one.
"""

import io
import re
import zipfile
from dataclasses import replace

from lxml import etree

from fitroom.chat.documents.files import Unreadable
from fitroom.chat.documents.package import (
    HIDDEN_TEXT,
    Element,
    Look,
    Package,
    attribute,
    local_name,
    named,
    replace_element,
    resolved,
    text_of,
)
from fitroom.storage.files import decode_text

_CONTAINER = "META-INF/container.xml"
_BOOK_OF_ONE_PAGE = {
    "mimetype": "application/epub+zip",
    _CONTAINER: '<container xmlns="urn:oasis:names:tc:opendocument:xmlns:container"><rootfiles>'
    '<rootfile full-path="book.opf" media-type="application/oebps-package+xml"/>'
    "</rootfiles></container>",
    "book.opf": '<package xmlns="http://www.idpf.org/2007/opf" version="3.0"><metadata/><manifest>'
    '<item id="page" href="page.html" media-type="application/xhtml+xml"/></manifest>'
    '<spine><itemref idref="page"/></spine></package>',
}
# XML has no place for control characters, and a browser shows what follows the page's end.
_DROPPED = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]|</(body|html)>", re.IGNORECASE)
# XHTML may close any element in its opening tag, which a parser of HTML takes for left open.
_SELF_CLOSED = re.compile(r"<(?!br\b)([\w:]+)(\s[^<>]*)?/>")
_CSS_SKIPPED = re.compile(r"/\*.*?\*/|@[^{};]*(;|\{(?:[^{}]|\{[^{}]*\})*+\})", re.DOTALL)
_KEPT_ATTRIBUTES = (
    *("colspan", "rowspan", "start", "type", "reversed", "value", "style"),
    *("display", "open", "close", "separators", "mathvariant", "encoding"),  # of formulas
)
# The library would run the text of these together.
_BLOCKS = (
    *("body", "div", "section", "article", "header", "footer", "nav", "aside", "main", "center"),
    *("figure", "figcaption", "form", "fieldset", "legend", "details", "summary", "dialog"),
    *("address", "dl", "dt", "dd", "noscript", "hgroup", "menu"),
)
_BLOCK_DISPLAYS = ("block", "flex", "grid")
_Rules = dict[str, dict[str, str]]  # the declarations for each selector, such as "span.note"


def book_of_one_page(page: bytes) -> bytes:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, text in _BOOK_OF_ONE_PAGE.items():
            archive.writestr(name, text)
        archive.writestr("page.html", page)
    return file.getvalue()


def prepare_epub(package: Package) -> None:
    package.unit = "chapter"
    main = attribute(named(package.tree(_CONTAINER), "rootfile")[0], "full-path")
    book = package.tree(main)
    for title in named(book, "title"):  # The library would put it before the first chapter.
        replace_element(title)
    files = {item.get("id"): resolved(main, item.get("href", "")) for item in named(book, "item")}
    locked = named(package.tree("META-INF/encryption.xml"), "CipherReference")
    chapters = dict.fromkeys(files.get(each.get("idref"), "") for each in named(book, "itemref"))
    if any(resolved("", each.get("URI", "")) in chapters for each in locked):
        raise Unreadable("it is protected against copying (DRM)")
    for name in chapters:
        if package.has(name):
            package.set_tree(name, _chapter(package, name))
        else:
            package.leave_out("chapters that are missing from the file")


def _chapter(package: Package, name: str) -> Element:
    text = _DROPPED.sub("", decode_text(package.archive.read(name)))
    parser = etree.HTMLParser(
        encoding="utf-8", remove_comments=True, remove_pis=True, no_network=True, huge_tree=True
    )
    page = etree.fromstring(b"<html>" + _SELF_CLOSED.sub(r"<\1\2></\1>", text).encode(), parser)
    if any(error.level_name == "FATAL" for error in parser.error_log):
        raise Unreadable("its elements are nested too deeply")
    rules = _rules(package, name, page)
    for unshown in named(page, "head", "script", "style", "template", "datalist", "rp"):
        replace_element(unshown)
    page.tag = "body"
    for element in list(page.iterdescendants()):
        _rewrite(package, element, rules)
    _repair_structure(page)
    package.show_all(page, Look(), _look)
    heading = next(page.iter("h1", "h2", "h3"), None)
    mark = etree.Element("p")
    mark.text = package.start_part("" if heading is None else " ".join(text_of(heading).split()))
    mark.tail = page.text
    page.text = None
    page.insert(0, mark)
    root = etree.Element("html", xmlns="http://www.w3.org/1999/xhtml")
    root.append(page)
    return root


def _repair_structure(page: Element) -> None:
    """Make explicit the line breaks and the nesting that a browser infers."""
    for item in named(page, "li"):
        if next(item.iterancestors("ul", "ol"), None) is None:
            item.tag = "div"
    for block in named(page, "div"):
        parent = block.getparent()
        assert parent is not None
        if parent.tag in ("table", "thead", "tbody", "tr", "ul", "ol"):
            replace_element(block, *block, text=block.text or "")
        else:
            block.addprevious(_break())
            block.append(_break())
    for inner in named(page, "ul", "ol"):
        previous = inner.getprevious()
        if previous is not None and previous.tag == "li":
            previous.append(inner)


def _break() -> Element:
    paragraph = etree.Element("p")
    paragraph.text = "\n"
    return paragraph


def _rules(package: Package, name: str, page: Element) -> _Rules:
    """Read the style sheets in the file. Only a tag or a class is understood as a selector."""
    linked = (resolved(name, link.get("href", "")) for link in named(page, "link"))
    files = [each for each in linked if each.endswith(".css") and package.has(each)]
    sheets = [package.archive.read(each).decode(errors="replace") for each in files]
    sheets += (text_of(each) for each in named(page, "style") if each.get("media") != "print")
    rules: _Rules = {}
    for rule in _CSS_SKIPPED.sub("", "\n".join(sheets)).split("}"):
        selectors, _, declarations = rule.partition("{")
        for selector in selectors.split(","):
            rules.setdefault(selector.strip(), {}).update(_declarations(declarations))
    return rules


def _declarations(text: str) -> dict[str, str]:
    pairs = (each.partition(":") for each in text.lower().replace("!important", "").split(";"))
    return {key.strip(): value.strip() for key, _, value in pairs if value}


def _rewrite(package: Package, element: Element, rules: _Rules) -> None:
    tag = str(element.tag).rpartition(":")[2]
    style = dict(rules.get(tag, {}))
    for name in element.get("class", "").split():
        style |= rules.get(f".{name}", {}) | rules.get(f"{tag}.{name}", {})
    style |= _declarations(element.get("style", ""))
    is_hidden = style.get("display") == "none" or element.get("hidden") is not None
    # A page that hides all of itself shows it again with a script, and a formula is hidden beside
    # a picture of it.
    if is_hidden and tag != "body" and not named(element, "math"):
        if text_of(element).strip():
            package.leave_out(HIDDEN_TEXT)
        replace_element(element)
        return
    text = _stand_in(package, element, tag)
    if text is not None:
        replace_element(element, text=text)
        return
    if element.get("face"):
        style["font-family"] = element.get("face", "")
    is_block = style.pop("display", "") in _BLOCK_DISPLAYS and tag in ("span", "a", "label")
    element.set("style", "; ".join(f"{key}: {value}" for key, value in style.items()))
    kept = [(key, value) for key, value in element.items() if key in _KEPT_ATTRIBUTES]
    element.attrib.clear()
    element.attrib.update(kept)
    if is_block or tag in _BLOCKS:
        element.tag = "div"
    elif tag.isalnum():
        element.tag = tag
    else:
        element.tag = "span"
    if tag in ("button", "label"):
        element.tail = f" {element.tail or ''}"


def _stand_in(package: Package, element: Element, tag: str) -> str | None:
    """Return the text for an element that shows something other than its content."""
    if tag in ("img", "svg", "canvas"):
        package.leave_out("pictures")
        words = element.get("alt") or " ".join(map(text_of, named(element, "text")))
        return f"[Picture: {words}]" if words.strip() else ""
    if tag in ("iframe", "object", "video", "audio"):
        package.leave_out("embedded objects")
        return ""
    if tag == "rt":
        return f"({text_of(element)})"
    if tag == "textarea":
        return f"[{text_of(element)}]"
    if tag == "select":
        options = named(element, "option")
        chosen = [each for each in options if each.get("selected") is not None] or options[:1]
        return f"[{', '.join(map(text_of, chosen))}]"
    if tag != "input":
        return None
    kind = element.get("type", "").lower()
    if kind in ("checkbox", "radio"):
        return "[ ] " if element.get("checked") is None else "[x] "
    return "" if kind in ("hidden", "password") else f"[{element.get('value', '')}]"


def _look(element: Element, look: Look) -> Look | None:
    name = local_name(element)
    if name == "math":
        return None
    style = _declarations(element.get("style", ""))
    shifts = {"sup": 1, "super": 1, "sub": -1}
    shift = shifts.get(name) or shifts.get(style.get("vertical-align", "").partition(" ")[0])
    is_moved = name == "span" and style.get("position") == "relative" and "font-size" in style
    if is_moved and re.match(r"-?0?\.[2-9]\d*em", style.get("top", "")):
        shift = 1 if style["top"].startswith("-") else -1
    look = look.shifted(shift) if shift else look
    return replace(look, font=style.get("font-family", look.font).partition(",")[0])
