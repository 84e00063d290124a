import os

import psutil

from fitroom.process.programs import running_programs
from tests.fixtures.windows import on_every_system

pytestmark = on_every_system


def test_a_process_that_cannot_be_read_does_not_hide_the_others(monkeypatch):
    real = psutil.Process.cmdline

    def cmdline(process):
        if process.pid != os.getpid():
            raise OSError(87, "Invalid parameter")  # as Windows says of one that is ending
        return real(process)

    monkeypatch.setattr(psutil.Process, "cmdline", cmdline)
    (own,) = running_programs()
    assert (own.pid, list(own.arguments)) == (os.getpid(), psutil.Process().cmdline())
