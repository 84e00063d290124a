"""A header without its types and its vocabulary, and with like blocks written once."""

import json
import re
from pathlib import Path

from fitroom.models.gguf.header import Skipped, read_header
from fitroom.models.gguf.shape import shape_of
from tests.catalogue.configs import header_of_config

GEOMETRY = Path(__file__).parents[2] / "resources" / "geometry.json"


def summary_of_file(path):
    if path.suffix == ".json":
        return summarise(*header_of_config(json.loads(path.read_bytes())))
    header = read_header(path)
    architecture = header.metadata["general.architecture"]
    settings = {
        key.removeprefix(f"{architecture}."): value
        for key, value in header.metadata.items()
        if key.startswith(f"{architecture}.") and not isinstance(value, Skipped | str)
    }
    settings["vocab_size"] = shape_of([header]).vocab_size
    return summarise(architecture, settings, {t.name: t.dims for t in header.tensors})


def summarise(architecture, settings, tensors):
    outside, blocks = {}, {}
    for name, dims in tensors.items():
        if block := re.fullmatch(r"blk\.(\d+)\.(.+)", name):
            blocks.setdefault(int(block[1]), {})[block[2]] = list(dims)
        else:
            outside[name] = list(dims)
    kinds, order = [], []
    for _, block in sorted(blocks.items()):
        if block not in kinds:
            kinds.append(block)
        order.append(kinds.index(block))
    return {
        "architecture": architecture,
        "settings": settings,
        "outside": outside,
        "kinds": kinds,
        "blocks": order,
    }


def write_summaries(summaries):
    def lines(summary):
        compact = (f'  "{k}": {json.dumps(v, separators=(",", ":"))}' for k, v in summary.items())
        return ",\n".join(compact)

    entries = (f' "{name}": {{\n{lines(summary)}\n }}' for name, summary in summaries.items())
    GEOMETRY.write_text("{\n" + ",\n".join(entries) + "\n}\n", encoding="utf-8", newline="\n")
