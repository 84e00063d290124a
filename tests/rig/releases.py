"""A loopback GitHub with llama.cpp's releases, which serves the rig's real engine."""

import hashlib
import io
import json
import sys
import tarfile
import time
from pathlib import Path

import pytest

from tests.rig import assets
from tests.rig.canned import CannedServer
from tests.rig.newer_engine import NEWER_BUILD, wrappers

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
    """As GitHub's documentation has it: the API is limited and downloads are not, a download
    redirects, and a release lists all of its files, however many there are."""

    def __init__(self):
        self.releases = {}  # tag: {file name: (content, what the API says of it)}
        self.latest = None
        self.refusal = None  # (status, headers) with which the API answers everything
        self.calls_left = 60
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
        self.make_stable(tag)

    def publish_newer(self, server):
        """Release a wrapper with which `server` poses as the newest stable build."""
        self.add_build(f"b{NEWER_BUILD}", "ubuntu-x64", packed(wrappers(server)))
        self.make_stable(f"b{NEWER_BUILD}")

    def make_stable(self, tag):
        """A stable version has no programs of its own, and names the build that has them."""
        self.latest = f"v0.{tag[1:]}.0"
        self.add(self.latest, "nightly-tag.txt", f"{tag}\n".encode())

    @property
    def archives(self):
        """The programs that were downloaded."""
        return [name for name in self.downloads if name != "nightly-tag.txt"]

    def _answer(self, request):
        kind, *rest = request.path.strip("/").split("/")
        if kind == "download":
            return 302, {"Location": f"{self.root}/storage/{'/'.join(rest)}"}, b""
        if kind == "storage":
            self.downloads.append(rest[1])
            return 200, {}, self.releases[rest[0]][rest[1]][0]
        if self.refusal:
            return *self.refusal, b"{}"
        allowed, self.calls_left = self.calls_left > 0, max(self.calls_left - 1, 0)
        limit = {"x-ratelimit-remaining": self.calls_left}
        limit["x-ratelimit-reset"] = int(time.time()) + 3600
        if not (allowed and request.headers.get("User-Agent")):
            return 403, limit, b'{"message": "API rate limit exceeded"}'
        tag = self.latest if rest == ["latest"] else rest[-1]
        if tag not in self.releases:
            return 404, limit, b'{"message": "Not Found"}'
        listed = [facts for _, facts in self.releases[tag].values()]
        release = {"tag_name": tag, "html_url": f"https://example.com/{tag}", "assets": listed}
        return 200, limit, json.dumps(release).encode()
