import pytest
from PySide6.QtGui import QImage

from fitroom.cli.ask_input import read_files
from fitroom.core.task import Task


@pytest.mark.parametrize("name", ["photo.jpg", "photo.png"])
def test_ask_sends_a_picture_without_its_metadata(qapp, tmp_path, name):
    pixels = bytes(n * 37 % 256 for n in range(64 * 64 * 3))
    image = QImage(pixels, 64, 64, QImage.Format.Format_RGB888)
    image.setText("Place", "my home")
    path = tmp_path / name
    assert image.save(str(path))
    raw = path.read_bytes()
    assert b"my home" in raw
    if name.endswith(".jpg"):  # a camera's EXIF, whose thumbnail has an end marker of its own
        raw = raw[:2] + b"\xff\xe1\x00\x11Exif\0\0\xff\xd9my home" + raw[2:]
    path.write_bytes(raw + b"a video of my home")
    [file] = read_files([str(path)], Task())
    assert b"my home" not in file.data
    sent = QImage.fromData(file.data)
    assert not sent.isNull()
    assert sent == QImage(str(path))
