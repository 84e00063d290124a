"""What the window remembers."""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class WindowSettings:
    SECTION: ClassVar[str] = "window"
    theme: str = "system"  # or light, dark
    text_percent: int = 100
    page: str = "models"
    geometry: str = ""  # as Qt saves it, in hexadecimal
