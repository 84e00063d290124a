"""A loopback GitHub with llama.cpp's releases, which serves the rig's real engine."""

import hashlib
import io
import json
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.rig import assets

_PROGRAMS = ("llama-server", "llama-fit-params", "ggml-rpc-server")


def packed_engine(vulkan=False):
    """The rig's engine as an official archive: one folder, with relative symlinks."""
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


def packed(files):
    """A .tar.gz of executable files, given as {name: text}."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(text.encode()), 0o755
            archive.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


class LoopbackReleases:
    def __init__(self):
        self.releases = {}  # tag: {file name: (content, what the API says of it)}
        self.latest = None
        self.refusal = None  # (status, headers) with which the API answers everything
        self.downloads = []
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.releases = self
        self._root = f"http://127.0.0.1:{self._server.server_port}"
        self.url = f"{self._root}/releases"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def add(self, tag, name, content, **listed):
        """`listed` overrides what the API says of the file."""
        facts = {
            "name": name,
            "size": len(content),
            "state": "uploaded",
            "digest": f"sha256:{hashlib.sha256(content).hexdigest()}",
            "browser_download_url": f"{self._root}/download/{tag}/{name}",
        }
        self.releases.setdefault(tag, {})[name] = (content, facts | listed)

    def add_build(self, tag, suffix, content, **listed):
        self.add(tag, f"llama-{tag}-bin-{suffix}.tar.gz", content, **listed)

    def publish(self, tag):
        """Release the real engine under `tag`, and point the latest version at it."""
        self.add_build(tag, "ubuntu-x64", packed_engine().read_bytes())
        self.add_build(tag, "ubuntu-vulkan-x64", packed_engine(vulkan=True).read_bytes())
        self.latest = f"v0.{tag[1:]}.0"
        self.add(self.latest, "nightly-tag.txt", f"{tag}\n".encode())

    def answer(self, path):
        kind, *rest = path.strip("/").split("/")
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


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.server.releases.answer(self.path)
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
