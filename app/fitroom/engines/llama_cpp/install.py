"""Puts a build in the engines folder. It is recorded there only once it has passed its test."""

import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from fitroom.core.engine import Engine
from fitroom.core.errors import FitroomError, Fix
from fitroom.core.task import Progress, Task
from fitroom.engines.llama_cpp.archives import unpack
from fitroom.engines.llama_cpp.assets import BACKENDS, Host, Package, choose_packages, read_package
from fitroom.engines.llama_cpp.builds import (
    Build,
    BuildSource,
    delete_build,
    known_builds,
    probe_build,
    record_build,
)
from fitroom.engines.llama_cpp.causes import NO_RUNTIME
from fitroom.engines.llama_cpp.preflight import check_computer
from fitroom.engines.llama_cpp.probe import DOES_NOT_WORK
from fitroom.engines.llama_cpp.programs import find_server
from fitroom.engines.llama_cpp.releases import Asset, Release
from fitroom.engines.llama_cpp.smoke import smoke_test
from fitroom.engines.names import unused_name
from fitroom.net.disk import check_room, writing_to
from fitroom.net.download import Source, download
from fitroom.storage.files import replace_file
from fitroom.storage.workspace import Workspace

NO_BUILD = "no_suitable_build"
_UNUSABLE = ("engine_broken", "engine_timeout", "engine_missing", "gpu_not_seen")
_BAD_DOWNLOAD = ("unverifiable", "checksum_mismatch", "bad_archive", "not_found")
_ARCHIVES = "archives"
_UNPACKED_RATIO = 3
_CONDA_BYTES = 1_000_000_000


def install_release(
    workspace: Workspace,
    releases: Sequence[Release],
    host: Host,
    task: Task,
    backend: str | None = None,
) -> Engine:
    """Install the first build that starts and sees the GPU, and say why the better ones did not.

    `releases` are in order of preference, but the back end matters more: an older CUDA build is
    much faster than a newer one for the processor.
    """
    check_computer(host, workspace.engines)
    ladders = [(release, choose_packages(host, release.files, backend)) for release in releases]
    reasons = list(dict.fromkeys(reason for _, ladder in ladders for reason in ladder.reasons))
    candidates = [(release, package) for release, ladder in ladders for package in ladder.packages]
    candidates.sort(key=lambda candidate: list(BACKENDS).index(candidate[1].backend))
    if candidates and candidates[0][0] is not releases[0]:
        title = candidates[0][1].title
        reasons.append(f"llama.cpp {releases[0].tag_name} has no {title} build to use yet.")
    detail = ""
    for release, package in candidates:
        # The last resort is kept even if it sees no GPU, and the user is told so.
        needs_gpu = package.title != candidates[-1][1].title
        try:
            engine = _install_package(workspace, release, package, host, reasons, needs_gpu, task)
        except FitroomError as error:
            replaceable = error.code in _BAD_DOWNLOAD and release is not releases[-1]
            if error.code not in _UNUSABLE and not replaceable:
                raise  # what was downloaded is kept for the next try
            cause = error.message.rpartition(DOES_NOT_WORK)[2]  # its path has just been deleted
            reasons.append(f"The {package.tag} {package.title} build failed its test. {cause}")
            detail = error.detail
        else:
            _delete_archives(workspace)
            return engine
    _delete_archives(workspace)
    kind = f"{BACKENDS[backend]} build" if backend else "build"
    message = f"llama.cpp {releases[0].tag_name} has no {kind} that runs on this computer."
    why = reasons or ["If the release is new, its files may still be uploading."]
    raise FitroomError(NO_BUILD, " ".join([message, *why]), detail=detail)


def _install_package(
    workspace: Workspace,
    release: Release,
    package: Package,
    host: Host,
    reasons: list[str],
    needs_gpu: bool,
    task: Task,
) -> Engine:
    notes = (*reasons, f"So the {package.tag} {package.title} build is used.") if reasons else ()
    existing = _working(workspace, package.name, task)
    if existing:
        if needs_gpu:
            _check_gpu(existing, package, host)
        return existing
    assets = [release.files[name] for name in (package.file, package.runtime) if name]
    archives = [_fetch(workspace, asset, task) for asset in assets]
    with _fresh_folder(workspace, package.name) as folder:
        server = _unpack(archives, folder, task)
        build = Build(package.name, str(server), BuildSource.RELEASE, package.backend, package.tag)
        engine = check_build(workspace, build, task)
        if needs_gpu:
            _check_gpu(engine, package, host)
        return _keep(workspace, build, engine, notes)


def _delete_archives(workspace: Workspace) -> None:
    # Errors are ignored, because a virus scanner may still be reading an archive.
    shutil.rmtree(workspace.cache / _ARCHIVES, ignore_errors=True)


def install_archive(workspace: Workspace, archive: Path, task: Task) -> Engine:
    """Install an archive that the user downloaded, with the CUDA libraries that lie beside it."""
    if not archive.is_file():
        raise FitroomError("bad_archive", f"There is no archive at {archive}.")
    plain = {_as_published(file): file for file in archive.parent.glob("*llama*")}
    package = read_package(_as_published(archive), plain)
    archives = [archive]
    if package and package.backend == "cuda":
        if package.runtime:
            archives.append(plain[package.runtime])
        else:
            task.tell(
                "Unless CUDA is installed here, this build also needs the release's "
                f"cudart archive for CUDA {package.version} in the same folder."
            )
    stem = re.sub(r"[^a-z0-9]+", "-", archive.name.lower().split(".")[0]).strip("-")[:40]
    taken = {build.name for build in known_builds(workspace)}
    name = unused_name(package.name if package else f"archive-{stem}".rstrip("-"), taken)
    with _fresh_folder(workspace, name) as folder:
        build = Build(name, str(_unpack(archives, folder, task)), BuildSource.ARCHIVE)
        if package:
            build = replace(build, backend=package.backend, tag=package.tag)
        return _keep(workspace, build, check_build(workspace, build, task), ())


def _as_published(archive: Path) -> str:
    """Return the archive's name without the number that a browser gives a second download."""
    return re.sub(r" ?\(\d+\)", "", archive.name).lower()


def install_conda(workspace: Workspace, task: Task) -> Engine:
    """Install conda-forge's build, unless a working one is installed already."""
    from fitroom.engines.llama_cpp.conda import install_package

    existing = _working(workspace, BuildSource.CONDA, task)
    if existing:
        return existing
    with _fresh_folder(workspace, BuildSource.CONDA) as folder:
        check_room(folder, _CONDA_BYTES, "The engine")
        install_package(folder, workspace.cache / "conda", task)
        build = Build(BuildSource.CONDA.value, str(find_server(folder)), BuildSource.CONDA)
        engine = check_build(workspace, build, task)
        lacks = ["has no CUDA"]
        if not engine.capabilities.vectorised:
            lacks.append(
                "leaves AVX2 and AVX-512 unused, which costs the processor most of its speed"
            )
        note = (
            f"This is conda-forge's build, which is slower: it {' and '.join(lacks)}. "
            "Install the official one when you can, on the Engines page or with "
            "`fitroom engine install`."
        )
        return _keep(workspace, build, engine, (note,))


def check_build(workspace: Workspace, build: Build, task: Task) -> Engine:
    """Probe a build and run its smoke test. Raise an error if it does not work."""
    task.report(Progress("Testing the engine"))
    engine = probe_build(workspace, build, task.cancel)
    smoke_test(engine, task.cancel)
    return engine


def _keep(workspace: Workspace, build: Build, engine: Engine, notes: tuple[str, ...]) -> Engine:
    notes = (" ".join(notes),) if notes else ()
    record_build(workspace, replace(build, notes=notes))
    return replace(engine, notes=notes)


def _working(workspace: Workspace, name: str, task: Task) -> Engine | None:
    """Return the installed build of this name, if there is one and it passes its test."""
    for build in known_builds(workspace):
        if build.name == name:
            try:
                return check_build(workspace, build, task)
            except FitroomError as error:
                # Windows does not say which library is missing, and it may be the build's own.
                if error.code not in (*_UNUSABLE, NO_RUNTIME.code):
                    raise
    return None


def _check_gpu(engine: Engine, package: Package, host: Host) -> None:
    gpus = [gpu for gpu in engine.capabilities.gpus or () if gpu.backend == package.backend]
    if host.nvidia_driver and package.backend == "vulkan":
        gpus = [gpu for gpu in gpus if not gpu.unified]
    if not gpus:
        message = "It starts but does not see the GPU, which a newer graphics driver may cure."
        raise FitroomError("gpu_not_seen", message)


def _fetch(workspace: Workspace, asset: Asset, task: Task) -> Path:
    if asset.sha256 is None:
        message = f"GitHub lists no sha256 for {asset.name}, so it could not be checked."
        raise FitroomError("unverifiable", message)
    target = workspace.cache / _ARCHIVES / asset.name
    label = "the CUDA libraries" if asset.name.startswith("cudart") else "the engine, llama.cpp"
    download(
        Source(asset.browser_download_url, asset.size, asset.sha256, label=label), target, task
    )
    return target


def _unpack(archives: list[Path], folder: Path, task: Task) -> Path:
    """Return the server. The libraries in the later archives are moved beside it."""
    task.report(Progress("Unpacking the engine"))
    check_room(folder, _UNPACKED_RATIO * sum(a.stat().st_size for a in archives), "The engine")
    unpack(archives[0], folder, task.cancel)
    inside = list(folder.iterdir())
    try:
        server = find_server(inside[0] if len(inside) == 1 else folder)
    except FitroomError as error:
        message = f"{archives[0].name} holds no llama-server for this system."
        raise FitroomError("engine_missing", message, Fix.UPDATE_ENGINE) from error
    for archive in archives[1:]:
        unpack(archive, folder / "runtime", task.cancel)
        for library in [path for path in (folder / "runtime").rglob("*") if path.is_file()]:
            replace_file(library, server.parent / library.name)
    return server


@contextmanager
def _fresh_folder(workspace: Workspace, name: str) -> Iterator[Path]:
    folder = workspace.engines / name
    try:
        with writing_to(workspace.engines):
            delete_build(workspace, name)
            folder.mkdir(parents=True)
            yield folder
    except BaseException:
        with suppress(OSError):
            delete_build(workspace, name)
        raise
