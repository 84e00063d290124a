"""Mends a quoted folder that ends in a backslash, as tab completion writes it: "C:\\My Models\\".

Windows reads that last `\\"` as a quote character, which no path can hold, and goes on as if it
were still inside the quotes.
"""

import os
import re
from collections.abc import Sequence

_CUT_SHORT = re.compile(r'(?P<option>--[\w-]+=)?(?P<folder>[^"]+)"(?P<rest> .*)?')
_START_OF_A_PATH = re.compile(r"[A-Za-z]:(\\|$)|\\\\\w|(\.\.?|~)\\")


def with_folders_mended(arguments: Sequence[str]) -> list[str]:
    for at, word in enumerate(arguments):
        found = _CUT_SHORT.fullmatch(word)
        if found and _is_folder(found["folder"]):
            later = list(arguments[at + 1 :])
            if found["rest"]:
                # From here on, spaces that were quoted have split words, and the others have not.
                swapped = " ".join(part.replace(" ", "\0") for part in (found["rest"], *later))
                later = list(filter(None, swapped.split("\0")))
            folder = f"{found['option'] or ''}{found['folder']}\\"
            return [*arguments[:at], folder, *with_folders_mended(later)]
    return list(arguments)


def _is_folder(text: str) -> bool:
    if _START_OF_A_PATH.match(text):
        return True
    return bool(text.strip(" .\\/")) and os.path.isdir(text)  # noqa: PTH112 (this never raises)
