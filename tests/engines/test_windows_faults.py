"""Faults of a Windows computer that stop every build. The statuses are scripted: on other systems
a process cannot exit with them."""

import subprocess

import pytest

from fitroom.core.errors import FitroomError, Fix
from fitroom.core.task import Task
from fitroom.engines.llama_cpp import install, preflight, probe
from fitroom.engines.llama_cpp.assets import Host
from fitroom.engines.llama_cpp.builds import Build, BuildSource, record_build
from fitroom.engines.llama_cpp.releases import fetch_release
from tests.fixtures.windows import on_every_system
from tests.rig.releases import LoopbackReleases, packed

pytestmark = on_every_system

HOST = Host("windows", "x64", None, "card", 590, (8.6,))
RUNTIME = ("msvcp140.dll", "vcruntime140.dll", "vcruntime140_1.dll")


@pytest.fixture
def system32(tmp_path, monkeypatch):
    folder = tmp_path / "Windows" / "System32"
    folder.mkdir(parents=True)
    for name in RUNTIME:
        (folder / name).touch()
    monkeypatch.setenv("SYSTEMROOT", str(folder.parent))
    monkeypatch.setenv("PATH", str(tmp_path / "nothing"))
    return folder


@pytest.fixture
def github(isolated, monkeypatch):
    with LoopbackReleases() as server:
        programs = packed({"llama-server": "", "llama-server.exe": ""})
        for kind in ("cuda-13.4", "cuda-12.4", "vulkan", "cpu"):
            server.add("b12774", f"llama-b12774-bin-win-{kind}-x64.zip", programs)
            if "cuda" in kind:
                server.add("b12774", f"cudart-llama-bin-win-{kind}-x64.zip", packed({"a.dll": ""}))
        monkeypatch.setenv("FITROOM_RELEASES_URL", server.url)
        yield server


def failure_of_install(workspace):
    task = Task()
    with pytest.raises(FitroomError) as failure:
        install.install_release(workspace, [fetch_release("b12774", task.cancel)], HOST, task)
    assert failure.value.fix is Fix.RETRY
    return failure.value


@pytest.mark.parametrize("library", RUNTIME)
def test_a_missing_runtime_is_found_before_any_download(workspace, system32, github, library):
    (system32 / library).unlink()
    failure = failure_of_install(workspace)
    assert library in failure.message and "Visual C++ Redistributable" in failure.message
    assert (failure.code, github.downloads) == ("missing_library", [])


def test_so_is_an_old_one(workspace, system32, github, monkeypatch):
    monkeypatch.setattr(preflight, "_visual_cpp_version", lambda architecture: (14, 29))
    assert "has 14.29" in failure_of_install(workspace).message
    assert github.downloads == []


def exits_with(status):
    return lambda argv, *_: subprocess.CompletedProcess(argv, status, "", "")


def refuses_with(number):
    def start(argv, *_):
        refusal = OSError(22, "应用程序控制策略已阻止此文件。")
        refusal.winerror = number
        raise FitroomError("engine_broken", f"{argv[0]} cannot be started.") from refusal

    return start


@pytest.mark.parametrize(
    ("run", "code", "remedy"),
    [
        (exits_with(0xC0000135), "missing_library", "Visual C++ Redistributable"),
        (exits_with(0xC0000139), "missing_library", "Visual C++ Redistributable"),
        (exits_with(0xC0E90002), "engine_blocked", "Smart App Control"),
        (refuses_with(4551), "engine_blocked", "Smart App Control"),
        (refuses_with(225), "engine_blocked", "virus scanner"),
    ],
)
def test_the_search_stops_at_the_first_build_and_keeps_its_download(
    workspace, system32, github, monkeypatch, run, code, remedy
):
    monkeypatch.setattr(probe, "run_tool", run)
    for _ in range(2):
        failure = failure_of_install(workspace)
        assert failure.code == code and remedy in failure.message
        assert [name[:6] for name in github.downloads] == ["llama-", "cudart"]


def test_a_build_that_has_lost_a_library_of_its_own_is_fetched_again(
    workspace, system32, github, monkeypatch
):
    server = workspace.engines / "b12774-cuda-13.4" / "llama-server.exe"
    record_build(workspace, Build(server.parent.name, str(server), BuildSource.RELEASE))
    server.touch()
    monkeypatch.setattr(probe, "run_tool", exits_with(0xC0000135))
    failure_of_install(workspace)
    assert [name[:6] for name in github.downloads] == ["llama-", "cudart"]
