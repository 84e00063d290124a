"""Where the files that ship with Fitroom lie."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel and a frozen app carry them inside the package; a checkout has them at its root.
_ROOT = (
    _PACKAGE / "resources"
    if (_PACKAGE / "resources").is_dir()
    else _PACKAGE.parents[1] / "resources"
)


def resource(*parts: str) -> Path:
    return _ROOT.joinpath(*parts)
