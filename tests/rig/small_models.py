"""GGUF files of a few kilobytes with the headers of a model, its shards and its companions."""

from tests.rig.gguf_files import write_gguf

ARCHITECTURE = "qwen35moe"


def _settings(name, width, mtp):
    return {
        "general.name": name,
        f"{ARCHITECTURE}.embedding_length": width,
        f"{ARCHITECTURE}.block_count": 1 + mtp,
        f"{ARCHITECTURE}.nextn_predict_layers": int(mtp),
    }


def model_file(path, name="Pebble", width=64, mtp=False, rows=64, extra=None):
    """Its size grows by 34/32 × `width` bytes with each row."""
    tensors = [("blk.0.ffn_up.weight", (width, rows), "Q8_0")]
    tensors += [("blk.1.nextn.eh_proj.weight", (width, 2), "Q8_0")] if mtp else []
    return write_gguf(path, ARCHITECTURE, _settings(name, width, mtp) | (extra or {}), tensors)


def flint_file(path):
    """Of an architecture that came after the checked build."""
    settings = {"flint.embedding_length": 64, "flint.block_count": 1}
    return write_gguf(path, "flint", settings, [("blk.0.ffn_up.weight", (64, 64), "Q8_0")])


def shard_files(folder, stem, count=3):
    return [
        model_file(
            folder / f"{stem}-{number + 1:05}-of-{count:05}.gguf",
            extra={"split.no": number, "split.count": count},
        )
        for number in range(count)
    ]


def head_file(path, name="Pebble", width=64):
    tensors = [("blk.1.nextn.eh_proj.weight", (width, 2), "Q8_0")]
    return write_gguf(path, ARCHITECTURE, _settings(name, width, True), tensors)


def drafter_file(path, architecture="dflash", width=64):
    settings = {f"{architecture}.block_count": 1, f"{architecture}.embedding_length": width}
    return write_gguf(path, architecture, settings, [("blk.0.ffn_up.weight", (64, 64), "Q8_0")])


def projector_file(path, name="Pebble", width=64, kind="qwen3vl_merger"):
    settings = {"clip.projector_type": kind, "clip.vision.projection_dim": width}
    settings |= {"general.name": name} if name else {}
    return write_gguf(path, "clip", settings, [("mm.0.weight", (32, 4), "F32")])


def flip_last_byte(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 0xFF
    path.write_bytes(content)
