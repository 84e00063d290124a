"""Programs and models that the tests share, built once into the user's cache folder.

`python -m tests.rig.assets` builds everything that the suite needs from the network.
"""

import asyncio
import hashlib
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import platformdirs
import requests
from filelock import FileLock

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("FITROOM_RIG") or platformdirs.user_cache_dir("fitroom-rig"))
DEBIAN = Path("/etc/debian_version").exists() and platform.machine() == "x86_64"
HAS_ENGINE = DEBIAN or sys.platform in ("win32", "darwin")
_PROCESSOR = "arm64" if platform.machine().lower() == "arm64" else "x64"
RELEASE_ENDING = {
    "win32": f"win-cpu-{_PROCESSOR}.zip",
    "darwin": f"macos-{_PROCESSOR}.tar.gz",
}.get(sys.platform, "ubuntu-x64.tar.gz")
_RELEASES = "https://github.com/ggml-org/llama.cpp/releases/download"
_CONVERTED_QUANTS = ("Q8_0", "Q4_K_M")
_GRANITE = "granite-3.1-1b-a400m-instruct-{}.gguf"
# Read now, because each test is cut off from Fitroom's variables.
_GIVEN_RELEASE, _GIVEN_STARTER = (
    Path(path) if (path := os.environ.get(name)) else None
    for name in ("FITROOM_RIG_RELEASE", "FITROOM_RIG_STARTER")
)


def cached(name, build):
    """Return the folder `name`, calling `build(folder)` unless an earlier call completed."""
    folder = CACHE / name
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / f"{name}.lock"):
        if not (folder / ".complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
            (folder / ".complete").touch()
    return folder


def digest(*inputs):
    """For the name of a cached folder, so that it is built again when an input changes."""
    parts = (x.read_bytes() if isinstance(x, Path) else repr(x).encode() for x in inputs)
    return hashlib.sha256(b"".join(parts)).hexdigest()[:10]


def install_conda(folder, *specs, platform=None):
    """`platform` names another system's packages, such as win-64."""
    import rattler

    async def install():
        system = rattler.Subdir(platform) if platform else rattler.Subdir.current()
        found = rattler.VirtualPackage.detect()
        if platform:
            name = rattler.PackageName(f"__{platform.split('-')[0]}")
            version, build = rattler.Version("10"), rattler.BuildString("0")
            found = [rattler.GenericVirtualPackage(name, version, build)]
        records = await rattler.solve(
            ["conda-forge"], specs, platforms=[system, "noarch"], virtual_packages=found
        )
        await rattler.install(records, folder, platform=system, show_progress=False)

    asyncio.run(install())


def conda_package(name, *specs):
    return cached(name, lambda folder: install_conda(folder, *specs))


def release_archive():
    """This system's official archive of the checked build, or else FITROOM_RIG_RELEASE."""
    from fitroom.engines.llama_cpp.builds import CHECKED_BUILD

    def build(folder):
        name = f"llama-{CHECKED_BUILD}-bin-{RELEASE_ENDING}"
        # Not through GitHub's API, which allows few requests from a shared address.
        reply = requests.get(f"{_RELEASES}/{CHECKED_BUILD}/{name}", timeout=60)
        reply.raise_for_status()
        (folder / name).write_bytes(reply.content)

    return _GIVEN_RELEASE or next(cached(f"archive-{CHECKED_BUILD}", build).glob("llama-*"))


def recent_engine():
    """On Debian, testing's llama-server, with Vulkan and the expert cache. Else a release's."""
    if not DEBIAN:
        archive = release_archive()
        folder = cached(f"unpacked-{archive.name}", lambda to: shutil.unpack_archive(archive, to))
        return next(p for p in folder.rglob("llama-server*") if p.stem == "llama-server")
    folder = cached("debian", lambda to: subprocess.run([HERE / "debian-engine", to], check=True))
    return folder / "llama" / "llama-server"


def cuda_engine():
    """Debian sid's llama-server, whose real CUDA back end runs on simulated cards."""
    sources = [HERE / "cuda-engine", HERE / "simgpu" / "cuda.c", HERE / "simgpu" / "cards.h"]
    name = f"cuda-{digest(*sources)}"
    folder = cached(name, lambda to: subprocess.run([sources[0], to], check=True))
    return folder / "llama" / "llama-server"


def conda_engine(build):
    """conda-forge's llama-server: 9222 is the first with MTP, and 8646 is from before it."""
    return conda_package(f"llama-{build}", f"llama.cpp =={build} cpu*") / "bin" / "llama-server"


def ollama():
    return conda_package("ollama", "ollama * cpu*") / "bin" / "ollama"


def vulkan_driver():
    return conda_package("lavapipe", "mesa-lavapipe") / "lib" / "libvulkan_lvp.so"


def standin(shape="tiny", *flags):
    """A stand-in written by standin.py, with its projector `mmproj.gguf` beside it."""
    script = HERE / "standin.py"
    name = f"{shape}-Q4_K_M.gguf"

    def build(folder):
        files = [folder / name, "--mmproj", folder / "mmproj.gguf"]
        subprocess.run([sys.executable, script, *files, "--shape", shape, *flags], check=True)

    return cached(f"standin-{shape}-{digest(script, flags)}", build) / name


def starter():
    """The starter model, fetched and converted by Fitroom itself."""

    def build(folder):
        command = [sys.executable, "-m", "fitroom", "pull", "starter"]
        subprocess.run(command, env=os.environ | {"FITROOM_HOME": str(folder)}, check=True)

    return _GIVEN_STARTER or next(cached("starter", build).rglob("*.gguf"))


def quantise(source, target, quant):
    """Write the GGUF `source` as `quant`, with the engine's own tool."""
    tool = recent_engine().with_name("llama-quantize")
    command = [tool, "--allow-requantize", source, target, quant]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
    assert done.returncode == 0, done.stderr


def granite(quant="Q4_K_M"):
    """A trained mixture of experts. Other quants are made from its Q8_0 when they are asked for."""
    name = _GRANITE.format(quant)
    if quant in _CONVERTED_QUANTS:
        return _granite_folder() / name
    source = granite("Q8_0")
    folder = f"granite-{quant}-{digest(HERE / 'granite.py', source.name)}"
    return cached(folder, lambda to: quantise(source, to / name, quant)) / name


def _granite_folder():
    script = HERE / "granite.py"

    def build(folder):
        converted = folder / _GRANITE.format("Q8_0")
        subprocess.run([sys.executable, script, converted], check=True)
        quantise(converted, folder / _GRANITE.format("Q4_K_M"), "Q4_K_M")

    return cached(f"granite-{digest(script, _CONVERTED_QUANTS)}", build)


def multilingual_encoder():
    """A trained embedding model, converted by minilm.py. Only benchmarks use it."""
    script = HERE / "minilm.py"
    name = "paraphrase-multilingual-MiniLM-L12-v2-Q8_0.gguf"

    def build(folder):
        subprocess.run([sys.executable, script, folder / name], check=True)

    return cached(f"minilm-{digest(script)}", build) / name


def simulated_cards(*cards, used_mib=600):
    """The variables under which a process sees these cards; simgpu/simgpu lists their names."""
    settings = {
        "SIMGPU_DRIVER": str(vulkan_driver()),
        "SIMGPU_CACHE": str(CACHE / "simgpu"),
        "SIMGPU_USED_MIB": str(used_mib),
    }
    command = [HERE / "simgpu" / "simgpu", *cards, "--", "env", "-0"]
    listing = subprocess.check_output(command, env=os.environ | settings, text=True)
    pairs = (entry.split("=", 1) for entry in listing.split("\0") if entry)
    prefixes = ("SIMGPU_", "VK_", "MESA_", "NODEVICE_", "LD_LIBRARY_PATH")
    variables = {name: value for name, value in pairs if name.startswith(prefixes)}
    return variables | {"FITROOM_CHECK_ANSWERS": "0"}  # Their answers are noise.


def prepare():
    recent_engine()
    starter()
    if not DEBIAN:
        return
    cuda_engine()
    conda_engine(9222)
    conda_engine(8646)
    ollama()
    vulkan_driver()
    granite("Q8_0")


if __name__ == "__main__" and HAS_ENGINE:
    prepare()
