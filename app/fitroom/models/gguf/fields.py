"""An architecture's settings in a header, as the types that they ought to have."""

from fitroom.models.gguf.cursor import damaged
from fitroom.models.gguf.header import Header

_LARGEST = 1 << 32


class Fields:
    """`fields.number("block_count")` reads `ARCHITECTURE.block_count`."""

    def __init__(self, header: Header, architecture: str) -> None:
        self._header = header
        self._prefix = f"{architecture}."

    def has(self, key: str) -> bool:
        return self._prefix + key in self._header.metadata

    def is_list(self, key: str) -> bool:
        return isinstance(self._header.metadata.get(self._prefix + key), tuple)

    def number(self, key: str, default: int = 0, layer: int | None = None) -> int:
        """Where there is a value for each layer, that layer's; without `layer`, the largest."""
        value = self._header.metadata.get(self._prefix + key, default)
        if isinstance(value, tuple) and value and all(isinstance(n, int) for n in value):
            # Some lists stop before the MTP blocks, which are built like the last layer.
            value = max(value) if layer is None else value[min(layer, len(value) - 1)]
        if not isinstance(value, int) or not 0 <= value < _LARGEST:
            raise damaged(self._header.name, f"{self._prefix + key} is not a count")
        return int(value)
