"""Chooses the window or the command line. The command line never loads Qt."""

import sys


def main() -> int:
    if sys.argv[1:]:
        from fitroom.cli.main import run_command

        return run_command(sys.argv[1:])
    from fitroom.ui.start import open_window

    return open_window()


if __name__ == "__main__":
    sys.exit(main())
