"""Paths, spelt so that llama.cpp can open them on Windows.

There it opens a chat template by the system's code page, and builds from before June 2026 spoil
every argument that is not ASCII. A folder's short (8.3) name is ASCII, on drives that keep them.
"""

import sys
from collections.abc import Sequence
from pathlib import Path


def with_openable_paths(argv: Sequence[str]) -> list[str]:
    return [*argv[:1], *map(_openable, argv[1:])]


def can_open(path: Path) -> bool:
    return sys.platform != "win32" or _openable(str(path)).isascii()


def _openable(word: str) -> str:
    if sys.platform == "win32" and not word.isascii() and (path := Path(word)).is_absolute():
        import ctypes

        # The file keeps its own name, by which the engine finds the later parts of a model.
        short = ctypes.create_unicode_buffer(32_768)
        if ctypes.windll.kernel32.GetShortPathNameW(str(path.parent), short, len(short)):
            return str(Path(short.value, path.name))
    return word
