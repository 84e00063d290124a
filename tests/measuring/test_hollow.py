import gguf
import numpy as np
import pytest

from fitroom.core.errors import FitroomError
from fitroom.core.shape import Tensor
from fitroom.core.task import Task
from fitroom.measuring import hollow as hollow_disk
from fitroom.measuring.hollow import allocated_bytes, fill, filling, require_holes, write_hollow
from fitroom.measuring.hollow_folder import hollow_folder, sweep
from fitroom.models.gguf.header import local_source, read_header
from fitroom.models.gguf.types import BY_NAME
from tests.fixtures.windows import on_every_system
from tests.rig.quants import write_quants

pytestmark = on_every_system

QUANTS = [name for name in BY_NAME if name[0] in "QTMNB" or name.startswith(("IQ", "F16", "F32"))]


def hollow_copy(original, path):
    with local_source(original) as source:
        return write_hollow(source, path, Task())


def test_a_copy_of_a_huge_model_has_its_header_and_size_and_takes_no_room(tmp_path):
    (original,) = write_quants(tmp_path, count=1, vocabulary=2000)
    copy = hollow_copy(original, tmp_path / "copy.gguf")
    assert copy.path.stat().st_size == original.stat().st_size > 11e9
    assert allocated_bytes(copy.path) < 40e6
    with original.open("rb") as real, copy.path.open("rb") as hollow:
        assert hollow.read(copy.header.data_offset) == real.read(copy.header.data_offset)
    assert read_header(copy.path).tensors == copy.header.tensors


def test_tokens_of_a_filled_mixture_reach_every_expert(tmp_path, tiny):
    copy = hollow_copy(tiny, tmp_path / "copy.gguf")
    fill([copy], has_experts=True, drafts=False, task=Task())
    tensors = gguf.GGUFReader(copy.path).tensors
    weights = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in tensors}
    embeddings = weights["token_embd.weight"] * weights["blk.3.post_attention_norm.weight"]
    chosen = np.argmax(embeddings @ weights["blk.3.ffn_gate_inp.weight"].T, axis=1)
    assert set(chosen) == set(range(16))
    assert not weights["output.weight"].any()
    assert not weights["blk.3.ffn_up_exps.weight"].any()


# The gguf library cannot unpack these three.
@pytest.mark.parametrize("kind", sorted(set(QUANTS) - {"Q8_K", "Q1_0", "Q2_0"}))
def test_embeddings_of_any_type_are_small_finite_and_varied(kind):
    dims = (512, 16)
    tensor = Tensor("token_embd.weight", dims, kind, BY_NAME[kind].size_bytes(dims))
    content = b"".join(filling(tensor, has_experts=True, drafts=False).chunks())
    packed = np.frombuffer(content, np.uint8).reshape(16, -1)
    values = gguf.dequantize(packed, gguf.GGMLQuantizationType[kind])
    assert values.shape == (16, 512)
    assert 0 < np.abs(values).max() < 10
    assert len({row.tobytes() for row in values}) == 16


def test_a_dense_model_needs_only_what_would_divide_by_zero():
    def filled(name):
        return filling(Tensor(name, (64,), "F32", 256), has_experts=False, drafts=True)

    assert filled("rope_freqs.weight").value == filled("blk.0.attn_norm.weight").value == 1
    assert filled("token_embd.weight") is filled("blk.0.attn_norm.bias") is None


def test_a_file_system_without_holes_is_refused_after_a_small_probe(tmp_path, monkeypatch):
    require_holes(tmp_path)
    monkeypatch.setattr(hollow_disk, "extend_with_hole", lambda file, n: file.write(bytes(n)))
    with pytest.raises(FitroomError, match="needs sparse files"):
        require_holes(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_sweep_takes_what_was_abandoned_and_not_what_is_in_use(workspace):
    with hollow_folder(workspace, Task()) as folder:
        (folder / "hollow.gguf").touch()
        sweep(workspace)
        assert (folder / "hollow.gguf").exists()
    assert not folder.exists()
    folder.mkdir()
    (folder / "hollow.gguf").touch()
    sweep(workspace)
    assert not folder.exists()
