"""Keeps Python's garbage collector from stalling the window while text is being drawn."""

import gc
import weakref

_drawing: weakref.WeakSet[object] = weakref.WeakSet()


def keep_collections_short(owner: object, wanted: bool) -> None:
    """A full collection walks every object in the app, which takes longer than a frame."""
    if wanted:
        if not _drawing:
            gc.freeze()
        _drawing.add(owner)
    elif owner in _drawing:
        _drawing.remove(owner)
        if not _drawing:
            gc.unfreeze()
