"""What a page may ask of the window that holds it."""

from typing import Protocol

from fitroom.domain.errors import FitroomError
from fitroom.domain.wishes import Wishes
from fitroom.workflows.runtime import Runtime


class Shell(Protocol):
    runtime: Runtime

    def show_page(self, name: str, tab: str = "") -> None: ...

    def show_source(self, source: str) -> None:
        """Open the Models page on a repository, a folder or a file."""

    def run(self, ref: str, wishes: Wishes, profile: str | None = None) -> None:
        """Install, download and launch as needed, with progress and Cancel; then open Chat."""

    def show_error(self, error: FitroomError) -> None: ...

    def show_notice(self, text: str) -> None: ...
