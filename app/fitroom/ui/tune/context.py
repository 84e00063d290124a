"""What the tabs of the Tune page share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fitroom.core.task import Task
from fitroom.ui.kit.notices import Banner
from fitroom.ui.shell import Shell


@dataclass(frozen=True)
class TuneContext:
    shell: Shell
    banner: Banner
    # Starts work that needs the whole machine, of which there is only ever one.
    measure: Callable[[Callable[[Task], Any], Callable[[Any], object]], None]
