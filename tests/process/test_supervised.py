import subprocess
import sys

import pytest

from fitroom.core.errors import FitroomError
from fitroom.process.log import MAX_LINE_CHARACTERS, MAX_LINES, EngineLog
from fitroom.process.supervised import HangLimits, SupervisedProcess, Watchdog
from tests.fixtures.serving import is_gone, until
from tests.fixtures.windows import on_every_system

pytestmark = on_every_system


def python(script, log=None):
    return SupervisedProcess([sys.executable, "-S", "-c", script], log or EngineLog())


def test_no_amount_or_encoding_of_output_stalls_the_child():
    process = python(
        "import os\n"
        "out = os.fdopen(1, 'wb')\n"
        "out.write(b'x' * 20_000_000 + b'\\n' + bytes(range(256)) * 2000 + b'line\\n' * 200_000)\n"
        "out.write('\\x1b[31m张 三\\x1b[0m\\r\\n'.encode() + b'\\xff no newline')\n"
        "out.close()"
    )
    until(lambda: process.exit_status() == 0)
    lines = process.lines()
    assert len(lines) == MAX_LINES
    assert lines[-2:] == ["张 三", "\ufffd no newline"]


def test_the_log_hides_keys_and_cuts_long_lines():
    log = EngineLog()
    log.hide("open-sesame")
    log.write(f"key open-sesame\napi_keys: ****same\n{'x' * (MAX_LINE_CHARACTERS - 4)}open-sesame")
    assert "same" not in log.text
    assert "open" not in log.text
    assert log.since(2) == (["x" * (MAX_LINE_CHARACTERS - 4) + "[key"], 3)


def test_stopping_ends_a_child_that_will_not_listen_and_its_own_children(monkeypatch):
    monkeypatch.setattr("fitroom.process.supervised._GRACE_S", 0.2)
    process = python(
        "import signal, subprocess, sys\n"
        "signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
        "child = subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(99)'])\n"
        "print(child.pid, flush=True)\n"
        "child.wait()"
    )
    grandchild = int(until(process.lines)[0])
    process.stop()
    process.stop()
    assert process.exit_status() is not None
    until(lambda: is_gone(grandchild))


def test_a_child_outlives_the_thread_that_started_it_and_not_the_process():
    script = (
        "import sys, threading\n"
        "from fitroom.process.log import EngineLog\n"
        "from fitroom.process.supervised import SupervisedProcess as Process\n"
        "argv, made = [sys.executable, '-c', 'import time; time.sleep(99)'], []\n"
        "thread = threading.Thread(target=lambda: made.append(Process(argv, EngineLog())))\n"
        "thread.start(); thread.join(); print(made[0].pid, flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as parent:
        child = int(parent.stdout.readline())
        assert not is_gone(child)
        parent.kill()
    until(lambda: is_gone(child))


def test_a_program_that_is_missing_is_named(tmp_path):
    with pytest.raises(FitroomError, match="nowhere cannot be started"):
        SupervisedProcess([str(tmp_path / "nowhere")], EngineLog())


@pytest.mark.parametrize(
    ("advancing", "busy", "answers", "symptom"),
    [
        (False, False, True, None),
        (True, True, False, None),  # a long prompt, with every HTTP thread taken
        (False, True, True, "made no progress"),
        (False, False, False, "stopped answering"),
    ],
)
def test_the_watchdog_tells_hung_from_slow(advancing, busy, answers, symptom):
    process = python("")
    until(lambda: process.exit_status() == 0)
    watchdog = Watchdog(process, HangLimits(check_s=0, silent_checks=3, stuck_checks=10))
    verdicts = (watchdog.check(step * advancing, busy, lambda: answers) for step in range(30))
    failure = next(filter(None, verdicts), None)
    assert symptom in failure.message if symptom else failure is None
