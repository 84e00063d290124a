"""Removes the place, camera and comments from a JPEG or a PNG, without decoding its pixels.

The window encodes each image again. The command line does not load Qt, so it uses this.
"""

import re

# An end marker, or the start of a segment. Restart markers and escaped bytes are image data.
_JPEG_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
_JPEG_END = 0xD9
_JPEG_METADATA = {*range(0xE1, 0xEE), 0xEF, 0xFE}  # 0xE0 and 0xEE say how to read the colours
_PNG_IMAGE_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"CgBI", b"IDAT", b"IEND")


def without_metadata(raw: bytes, media_type: str) -> bytes:
    """Return the image alone. Anything after its end, such as a phone's video, is dropped too."""
    if media_type == "image/jpeg":
        return _bare_jpeg(raw)
    return _bare_png(raw) if media_type == "image/png" else raw


def _bare_jpeg(raw: bytes) -> bytes:
    kept: list[bytes] = []
    at = 0
    while True:
        marker = _JPEG_MARKER.search(raw, at)
        if marker is None or marker[0][1] == _JPEG_END:
            return b"".join([*kept, raw[at : marker.end() if marker else None]])
        end = marker.end() + int.from_bytes(raw[marker.end() : marker.end() + 2])
        kept.append(raw[at : marker.start() if marker[0][1] in _JPEG_METADATA else end])
        at = end


def _bare_png(raw: bytes) -> bytes:
    kept = [raw[:8]]
    at = 8
    kind = b""
    while at < len(raw) and kind != b"IEND":
        end = at + 12 + int.from_bytes(raw[at : at + 4])
        kind = raw[at + 4 : at + 8]
        if kind in _PNG_IMAGE_CHUNKS:
            kept.append(raw[at:end])
        at = end
    return b"".join(kept)
