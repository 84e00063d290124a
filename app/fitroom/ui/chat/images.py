"""Reads pictures for a message, and chooses the reader for any file. Safe off the UI thread."""

import re
from pathlib import Path

from PySide6.QtCore import QBuffer, QByteArray, QIODevice, QSize, Qt
from PySide6.QtGui import QImage, QImageReader, QImageWriter, QPainter

from fitroom.chat.attachments import image_attachment
from fitroom.chat.conversation import Attachment
from fitroom.chat.documents.document import Document
from fitroom.chat.documents.files import read_file, refused
from fitroom.chat.documents.reading import parse_document, read_document
from fitroom.core.task import Task

MAX_SIDE_PIXELS = 1920  # a screenshot stays readable, and takes about 2,000 tokens
MAX_PIXELS = 60_000_000
_MAX_DECODED_MIB = MAX_PIXELS * 16 // 2**20 + 1  # Qt's own limit refuses deep colour sooner
_IMAGE = re.compile(  # PNG, JPEG, GIF, TIFF in either byte order, WebP, BMP
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|II\*\0|MM\0\*|RIFF....WEBP|BM....\0{4}", re.DOTALL
)


def from_file(path: Path, task: Task) -> Attachment | Document:
    if path.is_dir():
        return read_document(path, task)
    raw = read_file(path)
    if not _IMAGE.match(raw):
        return parse_document(path.name, raw, task)
    image = _decoded(raw, QSize(MAX_SIDE_PIXELS, MAX_SIDE_PIXELS))
    if image.isNull():
        cause = f"the image is damaged, or has more than {MAX_PIXELS // 10**6} megapixels"
        raise refused(path.name, cause)
    return from_image(path.name, image, photo=raw.startswith(b"\xff\xd8"))


def from_image(name: str, image: QImage, photo: bool = False) -> Attachment:
    """Engines read only PNG and JPEG, and no transparency. A photo's location is left behind."""
    if image.isNull():
        raise refused(name, "the image cannot be read")
    image = _within(image, QSize(MAX_SIDE_PIXELS, MAX_SIDE_PIXELS))
    flat = QImage(image.size(), QImage.Format.Format_RGB32)
    flat.fill(Qt.GlobalColor.white)
    with QPainter(flat) as painter:
        painter.drawImage(flat.rect(), image)
    kind = "jpeg" if photo else "png"
    buffer = QBuffer()
    writer = QImageWriter(buffer, kind.encode())
    writer.setQuality(90 if photo else -1)
    writer.write(flat)
    size = (flat.width(), flat.height())
    return image_attachment(name, f"image/{kind}", bytes(buffer.data().data()), size)


def thumbnail(image: Attachment, bounds: QSize) -> QImage:
    return _decoded(image.data, bounds)


def _decoded(raw: bytes, bounds: QSize) -> QImage:
    buffer = QBuffer()
    buffer.setData(QByteArray(raw))
    buffer.open(QIODevice.OpenModeFlag.ReadOnly)
    reader = QImageReader(buffer)
    reader.setAllocationLimit(_MAX_DECODED_MIB)
    reader.setAutoTransform(True)
    size = reader.size()
    if not size.isValid() or size.width() * size.height() > MAX_PIXELS:
        return QImage()
    return _within(reader.read(), bounds)


def _within(image: QImage, bounds: QSize) -> QImage:
    if image.width() <= bounds.width() and image.height() <= bounds.height():
        return image
    smooth = Qt.TransformationMode.SmoothTransformation
    return image.scaled(bounds, Qt.AspectRatioMode.KeepAspectRatio, smooth)
