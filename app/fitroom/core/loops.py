"""Detects an answer that keeps repeating itself."""

_PROBE_CHARS = 48
_MAX_PERIOD_CHARS = 2000
_CHECK_EVERY_CHARS = 200


def is_looping(text: str, repeats: int = 4, min_chars: int = 600) -> bool:
    """Return whether `text` ends in one passage repeated `repeats` times.

    The repetition must also cover at least `min_chars` characters.
    """
    if len(text) < min_chars:
        return False
    probe = text[-_PROBE_CHARS:]
    end = len(text) - 1
    earliest = max(len(text) - _PROBE_CHARS - _MAX_PERIOD_CHARS, 0)
    # The last words may also occur inside the passage, so try a few of their earlier places.
    for _ in range(8):
        start = text.rfind(probe, earliest, end)
        if start < 0:
            break
        period = len(text) - _PROBE_CHARS - start
        tail = text[-max(period * repeats, min_chars) :]
        if len(tail) >= period * repeats and tail[period:] == tail[:-period]:
            return True
        end = start + _PROBE_CHARS - 1
    return False


class LoopWatch:
    """Checks a growing text for loops only now and then, so that each token costs little."""

    def __init__(self) -> None:
        self._checked_chars = 0
        self._looping = False

    def looping(self, text: str) -> bool:
        if abs(len(text) - self._checked_chars) >= _CHECK_EVERY_CHARS:
            self._checked_chars = len(text)
            self._looping = is_looping(text)
        return self._looping

    def hopeless(self, text: str) -> bool:
        """Return whether the repetition is longer than anybody would have asked for."""
        return self.looping(text) and is_looping(text, repeats=12, min_chars=8000)
