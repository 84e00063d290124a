import re

from tests.manual.commands import PAGE, page

ROOT = PAGE.parents[1]
PAGES = [ROOT / "README.md", *sorted(PAGE.parent.glob("*.md"))]


def test_the_command_reference_is_current():
    assert PAGE.read_text(encoding="utf-8") == page(), "run: python -m tests.manual.commands"


def test_every_link_leads_somewhere():
    broken = []
    for source in PAGES:
        for target, anchor in re.findall(
            r"\]\((?!http)([^)#]*)#?([^)]*)\)", source.read_text("utf-8")
        ):
            path = source.parent / target if target else source
            if not path.exists() or (anchor and anchor not in anchors(path)):
                broken.append(f"{source.name}: {target}#{anchor}")
    assert not broken


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert not [path.name for path in PAGES[1:] if f"docs/{path.name}" not in readme]


def anchors(path):
    headings = re.findall(r"^#+ (.+)$", path.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
