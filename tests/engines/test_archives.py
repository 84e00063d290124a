import io
import sys
import tarfile
import zipfile

import pytest

from fitroom.core.cancel import Cancel
from fitroom.core.errors import FitroomError
from fitroom.engines.llama_cpp import archives
from tests.fixtures.windows import on_every_system

pytestmark = on_every_system

posix = pytest.mark.skipif(sys.platform == "win32", reason="symlinks and modes")


@pytest.fixture
def unpack(tmp_path):
    """Unpack a tar of (name, content) or (name, link's target, type), and return its folder."""

    def run(*entries):
        with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as tar:
            for name, content, *kind in entries:
                member = tarfile.TarInfo(name)
                member.mode = 0o4755
                if kind:
                    member.type, member.linkname = kind[0], content
                else:
                    member.size = len(content)
                tar.addfile(member, None if kind else io.BytesIO(content))
        archives.unpack(tmp_path / "a.tar.gz", tmp_path / "deep" / "out", Cancel())
        return tmp_path / "deep" / "out"

    return run


@posix
def test_links_and_the_right_to_run_survive(unpack):
    folder = unpack(
        ("./b/lib.so", "lib.so.0", tarfile.SYMTYPE),
        ("./b/lib.so.0", b"code"),
        ("./b/again", "./b/lib.so.0", tarfile.LNKTYPE),
    )
    assert str((folder / "b/lib.so").readlink()) == "lib.so.0"
    assert (folder / "b/lib.so").read_bytes() == (folder / "b/again").read_bytes() == b"code"
    assert (folder / "b/lib.so.0").stat().st_mode & 0o7777 == 0o755


@posix
@pytest.mark.parametrize(
    "entries",
    [
        [("../outside", b"x")],
        [("a/../../outside", b"x")],
        [("..\\outside", b"x")],
        [("C:outside", b"x")],
        [("link", "..", tarfile.SYMTYPE)],
        [
            ("a", ".", tarfile.SYMTYPE),
            ("a/b", "..", tarfile.SYMTYPE),
            ("a/b/outside", "x", tarfile.SYMTYPE),
        ],
        [("first", "second/..", tarfile.SYMTYPE), ("second", ".", tarfile.SYMTYPE)],
        [("hard", "../outside", tarfile.LNKTYPE)],
        [("pipe", "", tarfile.FIFOTYPE)],
    ],
)
def test_nothing_leaves_the_folder(unpack, tmp_path, entries):
    with pytest.raises(FitroomError) as refusal:
        unpack(("llama-server", b"x"), *entries)
    assert refusal.value.code == "bad_archive"
    assert [path.name for path in (tmp_path / "deep").iterdir()] == ["out"]


def test_an_absolute_name_is_refused(unpack, tmp_path):
    with pytest.raises(FitroomError, match="outside the engine's folder"):
        unpack((str(tmp_path / "outside"), b"x"))
    assert not (tmp_path / "outside").exists()


@pytest.mark.parametrize(("limit", "value"), [("MAX_ENTRIES", 1), ("MAX_UNPACKED_BYTES", 5)])
def test_an_archive_past_a_limit_is_refused(unpack, monkeypatch, limit, value):
    monkeypatch.setattr(archives, limit, value)
    with pytest.raises(FitroomError, match="holds more than"):
        unpack(("a", b"four"), ("b", b"four"))


def test_a_flat_zip_as_windows_gets(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as bundle:
        bundle.writestr("llama-server.exe", b"MZ")
    archives.unpack(tmp_path / "a.zip", tmp_path / "out", Cancel())
    assert (tmp_path / "out" / "llama-server.exe").read_bytes() == b"MZ"


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_cut_archive_is_called_damaged(unpack, tmp_path, kept):
    unpack(("a", bytes(range(256)) * 999))
    whole = (tmp_path / "a.tar.gz").read_bytes()
    (tmp_path / "cut.tar.gz").write_bytes(whole[: int(len(whole) * kept)])
    with pytest.raises(FitroomError, match="is damaged"):
        archives.unpack(tmp_path / "cut.tar.gz", tmp_path / "cut", Cancel())
