"""The fit and speed of a repository's best quant in a few words, from one header."""

from fitroom.backends.snapshot import Snapshot
from fitroom.domain import units
from fitroom.domain.options import GivenOptions
from fitroom.domain.plan_words import speed_words, verdict_words
from fitroom.domain.task import Task
from fitroom.library.find import list_quants
from fitroom.library.shapes import read_shape
from fitroom.models.geometry import resized
from fitroom.workflows.fitting.fit import best_row, plan_row


def glance(snapshot: Snapshot, source: str, given: GivenOptions, task: Task) -> str:
    models = list_quants(snapshot.workspace, source, task).models
    read = models[len(models) // 2]
    shape = read_shape(snapshot.workspace, read, task)
    if shape.purpose != "chat":
        return "Embedding model" if shape.purpose == "embedding" else "Draft model"
    shapes = (shape if m is read else resized(shape, m.size_bytes) for m in models)
    rows = [plan_row(snapshot, m, s, given, task) for m, s in zip(models, shapes, strict=True)]
    best = best_row(rows) or rows[0]
    if best.plan is None:
        return ""
    size = units.file_size(best.model.size_bytes)
    return " · ".join(filter(None, (size, verdict_words(best.plan), speed_words(best.plan))))
