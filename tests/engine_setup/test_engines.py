"""Choosing, installing, updating and rolling back llama.cpp, with the real engine."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from fitroom.core.errors import Cancelled, FitroomError
from fitroom.core.options import LaunchOptions
from fitroom.core.task import Answer, Task
from fitroom.engine_setup import builds as engine_list
from fitroom.engines.llama_cpp import install
from fitroom.engines.llama_cpp import updates as engine_install
from fitroom.engines.llama_cpp.assets import Host
from fitroom.engines.llama_cpp.builds import CHECKED_BUILD as TAG
from fitroom.engines.llama_cpp.releases import fetch_release
from fitroom.engines.llama_cpp.selection import current_engine, ensure_engine, installed_engines
from fitroom.measuring.update_check import check_update
from tests.fixtures.serving import prepare_launch
from tests.rig import assets
from tests.rig.releases import packed, packed_engine, starting

ANY = LaunchOptions()
NO_LIBRARY = 'echo "error while loading shared libraries: libcuda.so.1" >&2; exit 127'


@pytest.fixture
def told():
    return []


@pytest.fixture
def task(told):
    return Task(tell=told.append)


@pytest.fixture
def light(releases, llama_server):
    """Publish a build that only starts the rig's engine, and so is quick to install."""

    def publish(tag, suffix="ubuntu-x64", before="", **listed):
        script = {f"llama-{tag}/llama-server": starting(llama_server, before)}
        releases.add_build(tag, suffix, packed(script), **listed)
        releases.latest = tag

    publish(TAG)
    return publish


@pytest.fixture
def on_path(tmp_path, monkeypatch):
    def put(server, before=""):
        program = tmp_path / "bin" / "llama-server"
        program.parent.mkdir()
        program.write_text(starting(server, before))
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")

    return put


def names(workspace):
    return [engine.name for engine in installed_engines(workspace, Task())]


def test_a_first_run_installs_the_newest_stable_build_once(workspace, releases, task):
    releases.publish("b12774")
    releases.add_build("b99999", "ubuntu-x64", b"a nightly build")
    releases.make_stable("b12774")
    assert current_engine(workspace, ANY, task) is None
    with ThreadPoolExecutor(2) as pool:  # the window and the command line at once
        first, second = pool.map(lambda _: ensure_engine(workspace, ANY, task), range(2))
    assert first == second == ensure_engine(workspace, ANY, task)
    assert (first.name, first.capabilities.vectorised) == ("b12774-cpu", True)
    assert releases.archives == [f"llama-b12774-bin-{assets.RELEASE_ENDING}"]
    assert not assets.DEBIAN or Path(first.server[0]).with_name("libllama.so.0").is_symlink()
    assert not list(workspace.cache.rglob(f"*{assets.RELEASE_ENDING}"))


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (
            {"before": 'case "$*" in *smoke.gguf*) exit 1;; esac'},
            "b12774 CPU build failed its test",
        ),
        ({"state": "starter"}, "b12774 has no CPU build to use yet"),
        ({"digest": None}, "no sha256"),
    ],
)
def test_it_falls_back_to_the_checked_build(workspace, light, task, told, fault, words):
    light("b12774", **fault)
    assert ensure_engine(workspace, ANY, task).name == f"{TAG}-cpu"
    assert words in told[0] and f"So the {TAG} CPU build is used" in told[0]


def test_either_release_will_do_alone(workspace, releases, light, task):
    releases.latest = None
    assert engine_install.install_engine(workspace, task).name == f"{TAG}-cpu"
    light("b12774")
    releases.calls_left = 1  # other people on this network have used up the rest
    assert engine_install.install_engine(workspace, task).name == "b12774-cpu"


def test_a_checked_build_for_the_card_beats_a_newer_one_without(workspace, light, cards, task):
    cards("3060")
    light(TAG, "ubuntu-vulkan-x64")
    light("b12774")
    assert ensure_engine(workspace, ANY, task).name == f"{TAG}-vulkan"


def test_an_arc_is_offered_the_sycl_build(workspace, releases, light, cards, task):
    cards("Intel(R) Arc(TM) B580 Graphics:12216:192:9500")
    light(TAG, "ubuntu-vulkan-x64")
    device = "  SYCL0: Intel(R) Arc(TM) B580 Graphics (12216 MiB, 12000 MiB free)"
    lists_it = f'case "$*" in *--list-devices) echo "{device}"; exit;; esac'
    for precision in ("fp32", "fp16"):
        light(TAG, f"ubuntu-sycl-{precision}-x64", lists_it)
    host = Host("linux", "x64", (2, 39), "card")
    checked = [fetch_release(TAG, task.cancel)]
    assert install.install_release(workspace, checked, host, task).name == f"{TAG}-vulkan"
    assert "Arc B580" in engine_list.list_builds(workspace, task).sycl_offer
    engine = install.install_release(workspace, checked, host, task, "sycl")
    assert (engine.name, engine.capabilities.gpus[0].id) == (f"{TAG}-sycl-fp16", "SYCL0")
    assert not engine_list.list_builds(workspace, task).sycl_offer


def test_a_missing_system_library_stops_the_search_and_conda_forge_brings_its_own(
    workspace, releases, light, conda_channel, task, told
):
    for tag in (TAG, "b12774"):
        light(tag, before=NO_LIBRARY.replace("libcuda", "libgomp"))
    assert ensure_engine(workspace, ANY, task).name == "conda-forge"
    assert "apt install libgomp1" in told[0] and len(releases.archives) == 1


def test_a_card_on_an_old_system_gets_vulkan_and_the_reason(
    workspace, releases, cards, task, told, monkeypatch
):
    cards("3060")
    monkeypatch.setattr("fitroom.engines.llama_cpp.assets._glibc", lambda: (2, 36))
    releases.add_build(TAG, "ubuntu-cuda-12.8-x64", b"never fetched")
    engine = ensure_engine(workspace, ANY, task)
    assert [gpu.name for gpu in engine.capabilities.gpus] == ["NVIDIA GeForce RTX 3060"]
    assert "needs glibc 2.38" in told[0] and "Vulkan build is used" in told[0]


def test_it_steps_down_past_builds_that_do_not_start_or_see_no_gpu(
    workspace, releases, light, task
):
    beside = '[ -f "$(dirname "$0")/libcudart.so.12" ] || exit 9'
    light(TAG, "ubuntu-cuda-13.4-x64", NO_LIBRARY)
    light(TAG, "ubuntu-cuda-12.8-x64", beside)
    light(TAG, "ubuntu-vulkan-x64", 'case "$*" in *smoke.gguf*) kill -ILL $$;; esac')
    for version in ("12.8", "13.4"):
        runtime = packed({"cudart/libcudart.so.12": ""})
        releases.add(TAG, f"cudart-llama-{TAG}-bin-ubuntu-cuda-{version}-x64.tar.gz", runtime)
    host = Host("linux", "x64", (2, 39), "card", 590, (8.6,))
    engine = install.install_release(workspace, [fetch_release(TAG, task.cancel)], host, task)
    _, *causes = engine.notes[0].split("failed its test.")
    expected = ("system library", "does not see the GPU", "instructions that this processor")
    assert all(words in cause for words, cause in zip(expected, causes, strict=True))
    assert [path.name for path in workspace.engines.iterdir()] == [engine.name] == [f"{TAG}-cpu"]
    assert current_engine(workspace, ANY, task).notes == engine.notes


@pytest.mark.parametrize(
    ("listed", "code"),
    [({"digest": f"sha256:{'0' * 64}"}, "checksum_mismatch"), ({"digest": None}, "unverifiable")],
)
def test_an_archive_that_cannot_be_verified_is_never_unpacked(workspace, light, task, listed, code):
    light(TAG, **listed)
    with pytest.raises(FitroomError) as failure:
        ensure_engine(workspace, ANY, task)
    assert failure.value.code == code
    assert not list(workspace.engines.glob("*"))


def test_a_full_gpu_is_not_blamed_on_the_build(workspace, light, task, monkeypatch):
    light(TAG, before='[ -z "$FULL" ] || { echo "CUDA error: out of memory" >&2; exit 1; }')
    ensure_engine(workspace, ANY, task)
    with monkeypatch.context() as patch, pytest.raises(FitroomError, match="no memory left"):
        patch.setenv("FULL", "1")
        engine_install.install_recommended(workspace, task)
    assert names(workspace) == [f"{TAG}-cpu"]


def test_cancelling_leaves_no_half_installed_engine(workspace, light, task):
    impatient = Task()
    impatient = replace(
        impatient, report=lambda p: "Testing" in p.step and impatient.cancel.request()
    )
    with pytest.raises(Cancelled):
        ensure_engine(workspace, ANY, impatient)
    assert not list(workspace.engines.glob("*"))
    assert ensure_engine(workspace, ANY, task).name == f"{TAG}-cpu"


def test_an_engine_that_has_been_damaged_is_installed_again(workspace, light, task, told):
    Path(ensure_engine(workspace, ANY, task).server[0]).write_text(f"#!/bin/sh\n{NO_LIBRARY}")
    assert "system library" in engine_list.list_builds(workspace, task).rows[0].remarks[0]
    assert ensure_engine(workspace, ANY, task).capabilities.mtp
    assert "is passed over" in told[0]


def test_the_users_own_engine_is_used_while_it_will_do(
    workspace, light, on_path, b8646, task, told
):
    on_path(b8646)
    assert ensure_engine(workspace, ANY, task).name == "system"
    assert ensure_engine(workspace, ANY, task, needs_mtp=True).name == f"{TAG}-cpu"
    assert "too old for multi-token prediction" in told[0]
    assert (
        ensure_engine(workspace, LaunchOptions(engine="SYSTEM"), task, needs_mtp=True).name
        == "system"
    )
    assert engine_list.roll_back(workspace, task).name == "system"


def test_an_engine_blind_to_the_card_is_only_a_last_resort(
    workspace, releases, cards, on_path, llama_server, task, told
):
    cards("3060")
    on_path(llama_server, "export VK_DRIVER_FILES=none")
    releases.refusal = (503, {})
    assert current_engine(workspace, ANY, task) is None
    assert "does not see the NVIDIA" in engine_list.list_builds(workspace, task).rows[0].remarks[0]
    assert ensure_engine(workspace, ANY, task).name == "system"
    assert "does not see the GPU" in told[-2] and "RTX 3060" in told[-1]


def test_without_github_conda_forge_is_used_and_its_cost_is_told(
    workspace, conda_channel, nowhere, monkeypatch, task, told
):
    monkeypatch.setenv("FITROOM_RELEASES_URL", nowhere)
    engine = ensure_engine(workspace, ANY, task)
    assert (engine.name, engine.capabilities.build) == ("conda-forge", 9222)
    assert "cannot be reached" in told[0] and "slower" in told[1] and "AVX2" in told[1]
    assert " ".join(told).count("GitHub") == 1


def test_a_working_default_does_not_give_way_to_conda_forge(workspace, releases, light, task):
    ensure_engine(workspace, ANY, task)
    releases.refusal = (503, {})
    with pytest.raises(FitroomError) as failure:
        engine_install.install_engine(workspace, task)
    assert (failure.value.code, names(workspace)) == ("releases_unreachable", [f"{TAG}-cpu"])


def test_with_a_card_it_asks_first_and_offers_retry_and_an_archive(
    workspace, releases, cards, tmp_path
):
    cards("3060")
    releases.refusal = (
        403,
        {"X-RateLimit-Remaining": 0, "X-RateLimit-Reset": int(time.time()) + 1200},
    )
    with pytest.raises(FitroomError, match=r"(?s)no more requests for 20 min.*--yes"):
        ensure_engine(workspace, ANY, Task())
    archive = tmp_path / f"llama-{TAG}-bin-ubuntu-x64 (1).tar.gz"
    archive.symlink_to(packed_engine())
    answers = [Answer("retry"), Answer("archive", archive)]
    engine = ensure_engine(workspace, ANY, Task(ask=lambda question: answers.pop(0)))
    assert (engine.name, len(releases.requests)) == (f"{TAG}-cpu", 3)
    assert archive.exists()


def test_with_no_network_at_all_one_message_says_what_to_do(
    workspace, releases, tmp_path, monkeypatch
):
    releases.refusal = (200, {})  # as a hotel's sign-in page does
    monkeypatch.setenv("FITROOM_CONDA_CHANNEL", (tmp_path / "nothing").as_uri())
    with pytest.raises(FitroomError, match=r"No engine could be installed.*--archive"):
        ensure_engine(workspace, ANY, Task())
    assert not list(workspace.engines.glob("*"))


def test_an_update_becomes_the_default_only_after_its_test(workspace, releases, light, task):
    ensure_engine(workspace, ANY, task)
    assert engine_install.update_engine(workspace, task, check_update) is None
    light("b20000", state="starter")
    with pytest.raises(FitroomError, match="still be uploading"):
        engine_install.update_engine(workspace, task, check_update)
    light("b20000", before='case "$*" in *smoke.gguf*) exit 1;; esac')
    with pytest.raises(FitroomError, match="failed its test"):
        engine_install.update_engine(workspace, task, check_update)
    assert names(workspace) == [f"{TAG}-cpu"]
    light("b20001")
    releases.add("v1.0.0", "nightly-tag.txt", b"b20001\n")
    releases.latest = "v1.0.0"
    assert "b20001 is available" in engine_install.check_for_update(workspace, task).sentence
    engine_install.update_engine(workspace, task, check_update)
    assert names(workspace) == ["b20001-cpu", f"{TAG}-cpu"]
    engine_list.roll_back(workspace, task)
    assert names(workspace) == [f"{TAG}-cpu", "b20001-cpu"]


def test_removing_deletes_only_what_fitroom_installed(workspace, light, b9222, task):
    ensure_engine(workspace, ANY, task)
    engine_list.add_program(workspace, b9222, task, "Fork")
    engine_list.use_build(workspace, "fork", task)
    engine_list.remove_build(workspace, "fork", task)
    assert b9222.exists() and names(workspace) == [f"{TAG}-cpu"]
    engine_list.remove_build(workspace, f"{TAG}-cpu", task)
    assert not list(workspace.engines.iterdir())


@pytest.mark.parametrize("name", ["ollama", "../up", "two words", "b1-cpu", "x" * 65])
def test_a_name_that_would_mean_something_else_is_refused(workspace, b9222, name):
    with pytest.raises(FitroomError) as refusal:
        engine_list.add_program(workspace, b9222, Task(), name)
    assert refusal.value.code == "bad_name"


def test_a_mistyped_engine_is_blamed_and_not_its_model(workspace):
    with pytest.raises(FitroomError, match="http://") as refusal:
        prepare_launch(workspace, "its-model", {"engine": "localhost:1234"}, Task())
    assert refusal.value.code == "unknown_engine"


def test_the_command_lists_installs_and_explains(fitroom, light):
    assert fitroom("engine", "--json").json == {"engines": [], "previous": None, "others": []}
    light("b20000")
    installed = fitroom("engine", "install", "--build", "B20000", "--backend", "CPU", "--json").json
    assert (installed["name"], installed["default"], installed["mtp"]) == ("b20000-cpu", True, True)
    assert "*  b20000-cpu" in fitroom("engine").stdout
    failure = fitroom("engine", "use", "nonsense", "--json", status=1).json["error"]
    assert failure["code"] == "unknown_engine" and "b20000-cpu" in failure["message"]
