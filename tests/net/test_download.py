import errno
import hashlib
import random
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import certifi
import pytest

from fitroom.core.cancel import Cancel
from fitroom.core.errors import Cancelled, FitroomError
from fitroom.core.task import Task
from fitroom.net import disk, http
from fitroom.net.download import Source, download
from fitroom.net.http import certificate_bundle
from fitroom.net.pace import SpeedCap
from fitroom.net.partial import Partial
from fitroom.net.retry import RetryPolicy
from tests.fixtures.windows import on_every_system
from tests.rig.hub import Fault

pytestmark = on_every_system

CONTENT = random.Random(1).randbytes(320_000)
OTHER = random.Random(2).randbytes(320_000)
QUICK, ONCE = RetryPolicy(waits_s=(0,) * 4, stall_s=5), RetryPolicy(waits_s=())


@pytest.fixture
def source(hub):
    file = hub.add("o/r", "m.gguf", CONTENT)
    return Source(hub.address("o/r", "m.gguf"), file.size, file.sha256)


@pytest.fixture
def target(tmp_path):
    return tmp_path / "张 三" / "m.gguf"


def fails(code, source, target, policy=QUICK):
    with pytest.raises(FitroomError) as caught:
        download(source, target, Task(), policy=policy)
    assert caught.value.code == code, caught.value.message
    assert not target.exists()
    return caught.value.message


def stop_at(hub, source, target, size):
    hub.faults.append(Fault("drop", size))
    fails("connection_lost", source, target, ONCE)
    assert Partial(target).size_bytes == size
    hub.bytes_served = 0


def test_a_download_reports_its_progress_and_leaves_only_the_file(source, target):
    seen = []
    assert download(source, target, Task(report=seen.append)) == source.sha256
    assert target.read_bytes() == CONTENT
    assert [path.name for path in target.parent.glob("[!.]*")] == ["m.gguf"]
    assert (seen[-1].done, seen[-1].total) == (len(CONTENT), len(CONTENT))
    assert seen[-1].bytes_per_second > 0


def test_a_file_that_is_already_right_is_not_fetched(hub, source, target):
    target.parent.mkdir()
    target.write_bytes(CONTENT)
    download(source, target, Task())
    assert not hub.requests


def test_an_older_file_stays_until_its_replacement_is_whole(hub, source, target):
    target.parent.mkdir()
    target.write_bytes(OTHER)
    hub.faults.append(Fault("drop", 1000))
    with pytest.raises(FitroomError):
        download(source, target, Task(), policy=ONCE)
    assert target.read_bytes() == OTHER
    download(source, target, Task())
    assert target.read_bytes() == CONTENT


@pytest.mark.parametrize(
    "fault",
    [
        Fault("drop", 5000),
        Fault("status", status=503),
        Fault("status", status=403),  # the signed address has expired
        Fault("status", status=416),
        Fault("status", status=206),  # with no Content-Range
        Fault("page"),
        Fault("ignore_range"),
        Fault("early_range", 777),
        Fault("late_range", 777),
    ],
    ids=repr,
)
def test_a_resumed_download_gets_over_one_fault(hub, source, target, fault):
    stop_at(hub, source, target, 100_000)
    hub.faults.append(fault)
    seen = []
    download(source, target, Task(report=seen.append), policy=QUICK)
    assert target.read_bytes() == CONTENT
    assert not any("damaged" in progress.step for progress in seen)
    assert hub.requests[-1].headers["Range"] != "bytes=0-"


def test_a_stall_times_out_and_resumes(hub, source, target):
    hub.faults.append(Fault("stall", 100_000))
    download(source, target, Task(), policy=replace(QUICK, stall_s=0.3))
    assert target.read_bytes() == CONTENT


def test_a_server_that_never_honours_a_range_still_gives_the_file(hub, source, target):
    stop_at(hub, source, target, 100_000)
    hub.faults.extend([Fault("ignore_range")] * 9)
    download(source, target, Task(), policy=QUICK)
    assert target.read_bytes() == CONTENT


def test_patience_is_renewed_by_progress_and_runs_out_without_it(hub, source, target):
    hub.faults.extend([Fault("drop", 10_000)] * 10 + [Fault("status")] * 5)
    assert "failed (500)" in fails("server_error", source, target)
    assert Partial(target).size_bytes == 100_000


def test_a_tail_lost_in_a_power_cut_is_mended_without_fetching_the_rest(hub, source, target):
    stop_at(hub, source, target, 200_000)
    Partial(target).path.write_bytes(CONTENT[:195_000] + bytes(5000))
    download(source, target, Task(), policy=QUICK)
    assert target.read_bytes() == CONTENT
    assert hub.bytes_served == 120_000 + len(CONTENT) / 16


def test_a_server_that_always_sends_other_bytes_is_an_error(hub, source, target):
    hub.add("o/r", "m.gguf", OTHER, sha256=source.sha256)
    fails("checksum_mismatch", source, target)
    assert not Partial(target).path.exists()


def test_a_file_that_changes_under_a_pinned_checksum_is_refused(hub, source, target):
    stop_at(hub, source, target, 100_000)
    hub.add("o/r", "m.gguf", OTHER)
    fails("file_changed", source, target)
    assert Partial(target).size_bytes == 100_000


def test_the_start_of_another_version_is_not_continued(hub, source, target):
    stop_at(hub, source, target, 100_000)
    newer = replace(source, sha256=hub.add("o/r", "m.gguf", OTHER).sha256)
    download(newer, target, Task())
    assert (target.read_bytes(), hub.bytes_served) == (OTHER, len(OTHER))


@pytest.mark.parametrize("checksums", [True, False])
@pytest.mark.parametrize("final", [CONTENT, OTHER, OTHER[:50_000]], ids=["same", "new", "short"])
def test_with_nothing_listed_two_versions_are_never_joined(hub, source, target, checksums, final):
    hub.checksums, bare, told = checksums, Source(source.url), []
    stop_at(hub, bare, target, 100_000)
    hub.add("o/r", "m.gguf", final)
    sha256 = download(bare, target, Task(tell=told.append), policy=QUICK)
    assert (target.read_bytes(), sha256) == (final, hashlib.sha256(final).hexdigest())
    assert final != CONTENT or hub.bytes_served == 220_000
    assert bool(told) != checksums


def test_a_429_shows_its_wait_and_can_be_cancelled(hub, source, target):
    hub.faults.append(Fault("status", status=429, headers={"RateLimit": '"resolvers";r=0;t=55'}))
    cancel, steps = Cancel(), []

    def report(progress):
        steps.append(progress.step)
        if "Trying again" in progress.step:
            cancel.request()

    with pytest.raises(Cancelled):
        download(source, target, Task(cancel, report))
    assert "is limiting requests (429). Trying again in 55 s" in steps[-1]


def test_a_429_of_hours_is_an_error_that_names_the_wait(hub, source, target):
    hub.faults.append(Fault("status", status=429, headers={"Retry-After": "7200"}))
    assert "2.0 h" in fails("rate_limited", source, target)


def test_cancel_interrupts_a_stalled_read(hub, source, target):
    hub.faults.append(Fault("stall", 100_000))
    task = Task()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(download, source, target, task, policy=RetryPolicy(stall_s=600))
        hub.stalled.wait()
        task.cancel.request()
        assert isinstance(running.exception(60), Cancelled)


def test_a_second_downloader_waits_and_fetches_nothing(hub, source, target):
    waiting = threading.Event()
    with ThreadPoolExecutor() as pool, Partial(target).held(None):
        second = pool.submit(download, source, target, Task(report=lambda _: waiting.set()))
        waiting.wait()
        assert not hub.requests
        target.write_bytes(CONTENT)
    assert second.result() == source.sha256
    assert not hub.requests


def test_the_token_reaches_the_hub_and_not_the_storage_server(hub, source, target):
    hub.gated["o/r"] = "secret"
    assert "Accept its terms" in fails("gated", source, target)
    download(replace(source, headers={"Authorization": "Bearer secret"}), target, Task())
    assert [("Authorization" in r.headers, r.server) for r in hub.requests[1:]] == [
        (True, "hub"),
        (False, "storage"),
    ]


def test_a_proxy_carries_downloads_but_not_loopback(hub, source, target, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", hub.storage_url)
    download(source, target, Task())
    target.unlink()
    monkeypatch.setattr(http, "is_loopback", lambda _: False)
    download(source, target, Task())
    assert [request.path.startswith("http://") for request in hub.requests] == [0, 0, 1, 1]
    target.unlink()
    hub.close()
    assert "through the proxy" in fails("offline", source, target)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_an_untrusted_certificate_is_refused_at_once(target, tmp_path):
    pem = tmp_path / "own.pem"
    make = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=127.0.0.1"]
    subprocess.run([*make, "-keyout", pem, "-out", pem], check=True, capture_output=True)
    script = (
        "import socket, ssl, sys; c = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER);"
        "c.load_cert_chain(sys.argv[1]); s = socket.create_server(('127.0.0.1', 0));"
        "print(s.getsockname()[1], flush=True); c.wrap_socket(s.accept()[0], server_side=True)"
    )  # in a child, because this process's ssl module is set up for clients
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", script, pem], **pipes) as server:
        url = f"https://127.0.0.1:{int(server.stdout.readline())}/m.gguf"
        assert "system's store" in fails("bad_certificate", Source(url), target)


def test_an_absent_file_and_an_absent_server_are_named(hub, source, target):
    assert "does not have" in fails("not_found", Source(hub.address("o/r", "x.gguf")), target)
    hub.close()
    assert "Cannot reach 127.0.0.1" in fails("offline", source, target)


def test_too_little_room_is_refused_before_a_byte_is_fetched(hub, source, target, monkeypatch):
    monkeypatch.setattr(disk, "free_bytes", lambda _: 100_000)
    assert "needs 320 kB more" in fails("disk_full", source, target)
    assert not hub.requests


def test_a_write_that_fails_in_the_background_is_not_lost(source, target, monkeypatch):
    failures = [OSError(errno.EIO, "Input/output error")]

    def fsync(_):
        if failures:
            raise failures.pop()

    monkeypatch.setattr(disk, "_FLUSH_EVERY_BYTES", 1000)
    monkeypatch.setattr(disk.os, "fsync", fsync)
    assert "Input/output error" in fails("unwritable_folder", source, target)


def test_the_cap_holds_a_download_back(source, target):
    class Clockless(Cancel):
        waited_s = 0

        def sleep(self, seconds):
            self.waited_s = seconds  # without sleeping, the last wait is the sum of them all

    cancel = Clockless()
    download(source, target, Task(cancel), SpeedCap(lambda: 4000))
    assert cancel.waited_s == pytest.approx(len(CONTENT) / 4000, rel=0.2)


def test_a_variable_that_names_no_certificate_file_is_passed_over(monkeypatch, tmp_path):
    (own := tmp_path / "own.pem").touch()
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "uninstalled.pem"))
    monkeypatch.setenv("CURL_CA_BUNDLE", str(own))
    assert certificate_bundle() == str(own)
    own.unlink()
    assert certificate_bundle() == certifi.where()
