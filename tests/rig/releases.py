"""A loopback GitHub with llama.cpp's releases, which serves the rig's real engine."""

import hashlib
import io
import json
import sys
import tarfile
from pathlib import Path

import pytest

from tests.rig import assets
from tests.rig.canned import CannedServer

_PROGRAMS = ("llama-server", "llama-fit-params", "ggml-rpc-server")


def packed_engine(vulkan=False):
    """The rig's engine as an official archive: one folder, with relative symlinks."""
    if not assets.DEBIAN:
        return assets.release_archive()
    source = assets.recent_engine().parent

    def wanted(member):
        name = Path(member.name).name
        unused = name.startswith("llama-") and name not in _PROGRAMS and not member.isdir()
        return None if unused or ("vulkan" in name and not vulkan) else member

    def build(folder):
        with tarfile.open(folder / "engine.tar.gz", "w:gz", compresslevel=1) as archive:
            archive.add(source, "llama-b0", filter=wanted)

    name = f"release-{'vulkan' if vulkan else 'cpu'}-{source.stat().st_mtime_ns}"
    return assets.cached(name, build) / "engine.tar.gz"


def packed(files, compression="gz"):
    """A tar archive of executable files, given as {name: text}."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(text.encode()), 0o755
            archive.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


def starting(program, before=""):
    """A shell script that runs `before`, and then the program."""
    if sys.platform == "win32":
        pytest.skip("a shell script stands in for the program, and Windows runs none")
    return f'#!/bin/sh\n{before}\nexec "{program}" "$@"\n'


def write_channel(folder, server):
    """A conda channel with one package, llama.cpp, whose llama-server starts `server`."""
    index = {"name": "llama.cpp", "version": "9222", "build": "cpu_0", "build_number": 0}
    index |= {"depends": [], "subdir": "linux-64"}
    paths = {"paths_version": 1, "paths": [{"_path": "bin/llama-server", "path_type": "hardlink"}]}
    files = {"info/index.json": json.dumps(index), "info/paths.json": json.dumps(paths)}
    package = packed(files | {"bin/llama-server": starting(server)}, "bz2")
    name = "llama.cpp-9222-cpu_0.tar.bz2"
    record = index | {"size": len(package), "sha256": hashlib.sha256(package).hexdigest()}
    for platform, packages in (("noarch", {}), ("linux-64", {name: record})):
        (folder / platform).mkdir(parents=True)
        listing = {"info": {"subdir": platform}, "packages": packages}
        (folder / platform / "repodata.json").write_text(json.dumps(listing))
    (folder / "linux-64" / name).write_bytes(package)


class LoopbackReleases(CannedServer):
    def __init__(self):
        self.releases = {}  # tag: {file name: (content, what the API says of it)}
        self.latest = None
        self.refusal = None  # (status, headers) with which the API answers everything
        self.downloads = []
        super().__init__(self._answer)
        self.url = f"{self.root}/releases"

    def add(self, tag, name, content, **listed):
        """`listed` overrides what the API says of the file."""
        facts = {
            "name": name,
            "size": len(content),
            "state": "uploaded",
            "digest": f"sha256:{hashlib.sha256(content).hexdigest()}",
            "browser_download_url": f"{self.root}/download/{tag}/{name}",
        }
        self.releases.setdefault(tag, {})[name] = (content, facts | listed)

    def add_build(self, tag, suffix, content, **listed):
        self.add(tag, f"llama-{tag}-bin-{suffix}.tar.gz", content, **listed)

    def publish(self, tag):
        """Release the real engine under `tag`, and point the latest version at it."""
        self.add(tag, f"llama-{tag}-bin-{assets.RELEASE_ENDING}", packed_engine().read_bytes())
        if assets.DEBIAN:
            self.add_build(tag, "ubuntu-vulkan-x64", packed_engine(vulkan=True).read_bytes())
        self.latest = f"v0.{tag[1:]}.0"
        self.add(self.latest, "nightly-tag.txt", f"{tag}\n".encode())

    def _answer(self, request):
        kind, *rest = request.path.strip("/").split("/")
        if kind == "download":
            self.downloads.append(rest[1])
            return 200, {}, self.releases[rest[0]][rest[1]][0]
        if self.refusal:
            return *self.refusal, b"{}"
        tag = self.latest if rest == ["latest"] else rest[-1]
        if tag not in self.releases:
            return 404, {}, b'{"message": "Not Found"}'
        listed = [facts for _, facts in self.releases[tag].values()]
        return 200, {}, json.dumps({"tag_name": tag, "assets": listed}).encode()
