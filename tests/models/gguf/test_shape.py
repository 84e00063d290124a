import re
import subprocess

import pytest

from fitroom.core.errors import FitroomError
from fitroom.core.units import GIB, MIB
from fitroom.models.gguf.header import read_header
from fitroom.models.gguf.shape import shape_of
from tests.fixtures.windows import needs_the_whole_log
from tests.rig import architectures, standin
from tests.rig.gguf_files import write_gguf

F16_BYTES = 2
NORM = ((256,), "F32")


def shape(*paths):
    return shape_of([read_header(path) for path in paths])


def model(path, architecture="qwen35", blocks=range(4), extra=(), **settings):
    settings = {"block_count": 4, "embedding_length": 256, "attention.head_count": 4} | settings
    tensors = [("token_embd.weight", (256, 8), "Q8_0")]
    tensors += [(f"blk.{n}.attn_norm.weight", *NORM) for n in blocks]
    tensors += [(name, *NORM) for name in extra]
    metadata = {f"{architecture}.{key}": value for key, value in settings.items()}
    return write_gguf(path, architecture, metadata, tensors)


@pytest.mark.parametrize("architecture", architectures.SETTINGS)
@needs_the_whole_log
def test_caches_and_states_are_what_the_engine_allocates(tmp_path, llama_server, architecture):
    path = architectures.write_model(tmp_path / "model.gguf", architecture)
    log = architectures.engine_log(llama_server, path)
    assert "compute buffer size" in log, log[-500:]
    caches = re.findall(r"llama_kv_cache: size = +([\d.]+) MiB \( *(\d+) cells", log)
    states = re.findall(r"llama_memory_recurrent: size = +([\d.]+) MiB", log)
    ours, kv_mib = shape(path), {}
    for layer in ours.layers:
        cells = layer.window + architectures.UBATCH if layer.window else architectures.CONTEXT
        cells = -(-cells // 256) * 256
        if values := layer.key_values + layer.value_values:
            kv_mib[cells] = kv_mib.get(cells, 0) + cells * values * F16_BYTES / MIB
    assert ours.modelled
    theirs = {int(cells): float(mib) for mib, cells in caches if float(mib)}
    assert kv_mib == pytest.approx(theirs, abs=0.006)
    state_mib = sum(layer.state_bytes for layer in ours.layers) / MIB
    assert state_mib == pytest.approx(sum(map(float, states)), abs=0.006)


def test_the_35b_caches_ten_of_its_forty_layers(tmp_path):
    geometry = standin.SHAPES["35b-a3b"]
    writer = standin.gguf.GGUFWriter(None, "qwen35moe")
    standin.describe(writer, geometry, True, standin.vocabulary(1024))
    rows = standin.tensors(geometry, True, standin.Quant.Q8_0, standin.Quant.Q4_K)
    standin.write(writer, tmp_path / "35b.gguf", rows, lambda _: b"")
    big = shape(tmp_path / "35b.gguf")
    values = sum(layer.key_values + layer.value_values for layer in big.layers)
    assert values * F16_BYTES * big.context_length == 5 * GIB
    assert sum(layer.state_bytes for layer in big.layers) / MIB == pytest.approx(62.81, abs=0.01)
    assert (len(big.tensors), len(big.layers), len(big.mtp_layers)) == (753, 40, 1)
    assert (big.mtp_layers[0].key_values + big.mtp_layers[0].value_values) * F16_BYTES == 2048
    assert (big.expert_count, big.experts_used, big.vocab_size) == (256, 8, 1024)


def test_the_header_and_not_the_name_decides_about_mtp(tmp_path):
    announced = {"block_count": 5, "nextn_predict_layers": 1}
    head = ["blk.4.nextn.enorm.weight"]
    assert not shape(model(tmp_path / "Qwen-MTP.gguf")).mtp_layers
    assert shape(model(tmp_path / "plain.gguf", extra=head, **announced)).mtp_layers
    stripped = shape(model(tmp_path / "stripped.gguf", **announced))
    assert (len(stripped.layers), stripped.mtp_layers) == (4, ())


def test_a_head_that_no_engine_drafts_with_takes_no_memory(tmp_path):
    announced = {"block_count": 5, "nextn_predict_layers": 1}
    glm = shape(model(tmp_path / "m", "glm4", extra=["blk.4.nextn.enorm.weight"], **announced))
    assert (len(glm.layers), len(glm.tensors), glm.mtp_layers) == (4, 5, ())


def test_a_separate_head_counts_as_the_mtp_block_and_is_no_model_itself(tmp_path):
    announced = {"block_count": 5, "nextn_predict_layers": 1}
    head = model(tmp_path / "mtp.gguf", blocks=[4], extra=["blk.4.nextn.enorm.weight"], **announced)
    both = shape(model(tmp_path / "model.gguf"), head)
    assert (len(both.layers), len(both.mtp_layers)) == (4, 1)
    assert [tensor.name for tensor in both.tensors[5:]] == [
        "blk.4.draft.token_embd.weight",
        "blk.4.attn_norm.weight",
        "blk.4.nextn.enorm.weight",
    ]
    assert not shape(model(tmp_path / "other.gguf", "qwen35moe"), head).mtp_layers
    with pytest.raises(FitroomError, match="is an MTP head"):
        shape(head)


def test_the_engines_own_shards_make_the_same_shape(tmp_path, llama_server, tiny):
    split = [llama_server.with_name("llama-gguf-split"), "--split-max-tensors", "70"]
    subprocess.run([*split, tiny, "tiny"], cwd=tmp_path, check=True, capture_output=True)
    shards = sorted(tmp_path.glob("tiny-*.gguf"))
    assert len(shards) == 3
    assert shape(*shards) == shape(tiny)
    for present, missing in ((shards[:2], 3), (shards[::2], 2), (shards[1:], 1)):
        with pytest.raises(FitroomError, match=f"file {missing} is missing"):
            shape(*present)


def test_an_unknown_architecture_is_described_but_not_trusted(tmp_path):
    future = shape(model(tmp_path / "model.gguf", "qwen9"))
    assert not future.modelled
    assert (len(future.layers), len(future.tensors), future.context_length) == (4, 5, 4096)


def test_a_projector_is_no_model(tiny):
    with pytest.raises(FitroomError, match="is a vision projector"):
        shape(tiny.with_name("mmproj.gguf"))


@pytest.mark.parametrize(
    "settings",
    [{"block_count": 4_000_000_000}, {"block_count": "four"}, {"attention.head_count": [1.5]}],
)
def test_absurd_geometry_is_refused(tmp_path, settings):
    with pytest.raises(FitroomError, match="is damaged"):
        shape(model(tmp_path / "model.gguf", **settings))
