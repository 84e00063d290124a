from dataclasses import replace

import pytest

from fitroom.core.machine import Cpu, Gpu, Machine
from fitroom.engines.llama_cpp.assets import Host, choose_packages, describe_host

WINDOWS = "cpu-x64 cpu-arm64 vulkan-x64 cuda-12.4-x64 cuda-13.4-x64 rocm-10.0-x64 sycl-x64"
LINUX = "x64 arm64 s390x vulkan-x64 cuda-12.8-x64 cuda-13.4-x64 rocm-10.0-x64"
FILES = [
    *(f"llama-b11669-bin-win-{suffix}.zip" for suffix in WINDOWS.split()),
    *(f"llama-b11669-bin-ubuntu-{suffix}.tar.gz" for suffix in LINUX.split()),
    *(f"llama-b11669-bin-macos-{suffix}.tar.gz" for suffix in ("arm64", "x64")),
    *(f"cudart-llama-bin-win-cuda-{v}-x64.zip" for v in ("12.4", "13.4")),
    *(f"cudart-llama-b11669-bin-ubuntu-cuda-{v}-x64.tar.gz" for v in ("12.8", "13.4")),
    "llama-b11669-xcframework.zip",
]
NEW, OLD = (2, 39), (2, 35)


def nvidia(system, driver, *cards, glibc=NEW):
    return Host(system, "x64", glibc if system == "linux" else None, "card", driver, cards)


MACHINES = {
    "GTX 1060, Windows": (nvidia("windows", 581, 6.1), "CUDA 12.4, Vulkan, CPU", ""),
    "RTX 3060, Windows": (nvidia("windows", 591, 8.6), "CUDA 13.4, CUDA 12.4, Vulkan, CPU", ""),
    "RTX 3060, driver 552": (nvidia("windows", 552, 8.6), "CUDA 12.4, Vulkan, CPU", ""),
    "RTX 2060, driver 472": (nvidia("windows", 472, 7.5), "Vulkan, CPU", "driver 525"),
    "GTX 780, Windows": (nvidia("windows", 530, 3.5), "Vulkan, CPU", "card of this age"),
    "RTX 5070, Windows": (nvidia("windows", 591, 12.0), "CUDA 13.4, Vulkan, CPU", ""),
    "RTX 5070, driver 576": (nvidia("windows", 576, 12.0), "Vulkan, CPU", "RTX 50"),
    "RTX 3090 and P40": (nvidia("linux", 580, 8.6, 6.1), "CUDA 12.8, Vulkan, CPU", ""),
    "V100, Ubuntu 24.04": (nvidia("linux", 580, 7.0), "CUDA 12.8, Vulkan, CPU", ""),
    "RTX 5090, driver 570": (nvidia("linux", 570, 12.0), "CUDA 12.8, Vulkan, CPU", ""),
    "RTX 4090, Ubuntu 22.04": (nvidia("linux", 580, 8.9, glibc=OLD), "Vulkan, CPU", "glibc 2.38"),
    "Radeon, Windows": (Host("windows", graphics="card"), "Vulkan, CPU", ""),
    "Radeon, Linux": (Host("linux", glibc=NEW, graphics="card"), "Vulkan, CPU", ""),
    "Intel laptop": (Host("windows", graphics="integrated"), "Vulkan, CPU", ""),
    "Snapdragon laptop": (Host("windows", "arm64", graphics="integrated"), "CPU", ""),
    "Debian 12 server": (Host("linux", glibc=(2, 36)), "CPU", ""),
    "Graviton, Ubuntu 24.04": (Host("linux", "arm64", NEW), "CPU", ""),
    "Raspberry Pi, Debian 12": (Host("linux", "arm64", (2, 36)), "", "this system has 2.36"),
    "Alpine": (Host("linux"), "", "needs glibc"),
    "Intel Mac": (Host("macos"), "CPU", ""),
    "M3 Mac": (Host("macos", "arm64", graphics="card"), "Metal", ""),
}


@pytest.mark.parametrize("name", MACHINES)
def test_each_machine_gets_its_builds_best_first(name):
    host, titles, reason = MACHINES[name]
    ladder = choose_packages(host, FILES)
    assert ", ".join(package.title for package in ladder.packages) == titles
    assert reason in " ".join(ladder.reasons)
    assert bool(reason) == bool(ladder.reasons)
    for package in ladder.packages:
        assert (package.system, package.architecture) == (host.system, host.architecture)
        assert (package.runtime is not None) == (package.backend == "cuda")


@pytest.mark.parametrize("system", ["windows", "linux"])
@pytest.mark.parametrize(
    ("capability", "driver_cuda", "first"),
    [(7.5, "13.0", 12), (7.5, None, 12), (8.0, "13.2", 12), (7.5, "13.4", 13), (8.6, "13.0", 13)],
)
def test_a_card_whose_code_the_driver_compiles_gets_a_toolkit_that_it_knows(
    system, capability, driver_cuda, first
):
    card = Gpu("Card", "cuda", 1, 1, driver="591.2", driver_cuda=driver_cuda)
    card = replace(card, compute_capability=capability)
    host = describe_host(Machine(Cpu("", 4), 1, 1, gpus=(card,), system=system))
    packages = choose_packages(replace(host, architecture="x64", glibc=NEW), FILES).packages
    assert packages[0].toolkit[0] == first
    assert [package.backend for package in packages] == ["cuda", "cuda", "vulkan", "cpu"]


def test_cuda_comes_with_the_runtime_of_its_own_version_and_system():
    windows = choose_packages(nvidia("windows", 552, 8.6), FILES).packages[0]
    linux = choose_packages(nvidia("linux", 590, 8.6), FILES).packages[0]
    assert windows.runtime == "cudart-llama-bin-win-cuda-12.4-x64.zip"
    assert linux.runtime == "cudart-llama-b11669-bin-ubuntu-cuda-13.4-x64.tar.gz"


def test_toolkit_versions_may_drift():
    files = [name.replace("13.4", "13.10") for name in FILES]
    assert choose_packages(nvidia("windows", 600, 8.6), files).packages[0].title == "CUDA 13.10"


def test_cuda_without_its_runtime_is_passed_over():
    ladder = choose_packages(nvidia("windows", 591, 8.6), [f for f in FILES if "cudart" not in f])
    assert ladder.packages[0].backend == "vulkan"
    assert "no CUDA libraries" in ladder.reasons[0]


def test_a_back_end_that_is_asked_for_is_the_only_one():
    ladder = choose_packages(Host("linux", glibc=NEW, graphics="card"), FILES, "rocm")
    assert [package.name for package in ladder.packages] == ["b11669-rocm-10.0"]


@pytest.mark.parametrize(
    ("gpu", "expected"),
    [
        (Gpu("RTX 3060", "cuda", 1, 1, driver="580.95.05", compute_capability=8.6), ("card", 580)),
        (Gpu("Radeon RX 7800 XT", "vulkan", 1, 1, driver="32.0"), ("card", None)),
        (Gpu("Intel UHD Graphics", "vulkan", 1, 1, unified=True), ("integrated", None)),
        (Gpu("Apple M3", "metal", 1, 1, unified=True), ("card", None)),
    ],
)
def test_the_host_is_read_from_a_scan(gpu, expected):
    host = describe_host(Machine(Cpu("", 4), 1, 1, gpus=(gpu,)))
    assert (host.graphics, host.nvidia_driver) == expected
