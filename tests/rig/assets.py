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
from filelock import FileLock

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("FITROOM_RIG") or platformdirs.user_cache_dir("fitroom-rig"))
SUPPORTED = Path("/etc/debian_version").exists() and platform.machine() == "x86_64"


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


def conda_package(name, *specs):
    def build(folder):
        import rattler

        async def install():
            found = rattler.VirtualPackage.detect()
            records = await rattler.solve(["conda-forge"], specs, virtual_packages=found)
            await rattler.install(records, folder, show_progress=False)

        asyncio.run(install())

    return cached(name, build)


def recent_engine():
    """Debian testing's llama-server: vectorised, with Vulkan, RPC and the expert cache."""
    folder = cached("debian", lambda to: subprocess.run([HERE / "debian-engine", to], check=True))
    return folder / "llama" / "llama-server"


def cuda_engine():
    """Debian sid's llama-server, whose real CUDA back end runs on simulated cards."""
    sources = [HERE / "cuda-engine", HERE / "simgpu" / "cuda.c", HERE / "simgpu" / "cards.h"]
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:10]
    folder = cached(f"cuda-{digest}", lambda to: subprocess.run([sources[0], to], check=True))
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
    digest = hashlib.sha256(script.read_bytes() + repr(flags).encode()).hexdigest()[:10]
    name = f"{shape}-Q4_K_M.gguf"

    def build(folder):
        files = [folder / name, "--mmproj", folder / "mmproj.gguf"]
        subprocess.run([sys.executable, script, *files, "--shape", shape, *flags], check=True)

    return cached(f"standin-{shape}-{digest}", build) / name


def starter():
    """The starter model, fetched and converted by Fitroom itself."""

    def build(folder):
        command = [sys.executable, "-m", "fitroom", "pull", "starter"]
        subprocess.run(command, env=os.environ | {"FITROOM_HOME": str(folder)}, check=True)

    return next(cached("starter", build).rglob("*.gguf"))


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
    return {name: value for name, value in pairs if name.startswith(prefixes)}


def prepare():
    recent_engine()
    cuda_engine()
    conda_engine(9222)
    conda_engine(8646)
    ollama()
    vulkan_driver()
    starter()


if __name__ == "__main__" and SUPPORTED:
    prepare()
