"""The user's consent to weekly checks. The window reads it without loading the network code."""

import time
from dataclasses import dataclass
from typing import ClassVar

_WEEK_S = 7 * 24 * 3600


@dataclass(frozen=True)
class UpdateSettings:
    SECTION: ClassVar[str] = "updates"
    weekly: bool = False
    checked_at: int = 0

    @property
    def due(self) -> bool:
        return self.weekly and abs(time.time() - self.checked_at) >= _WEEK_S
