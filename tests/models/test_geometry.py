import math
import re
from dataclasses import replace

import pytest

from fitroom.core.model import Model, ModelFile
from fitroom.models.catalogue import catalogue
from fitroom.models.geometry import approximate_shape, geometries
from fitroom.models.gguf.header import read_header
from fitroom.models.gguf.shape import shape_of
from tests.catalogue.summaries import summary_of_file
from tests.fixtures.windows import needs_the_whole_log
from tests.rig import architectures, standin
from tests.rig.catalogue_models import NOT_QWEN, write_catalogue_model


def listed(geometry, size_bytes, mtp=False):
    file = ModelFile("model.gguf", size_bytes)
    return Model("a/b:Q", "Model", "Q", (file,), geometry=geometry, mtp_expected=mtp)


def weights(shape):
    return sum(math.prod(tensor.dims) for tensor in shape.tensors)


@pytest.mark.parametrize("geometry", ["35B-A3B", "27B", "9B"])
def test_it_has_the_weights_of_the_published_geometry(geometry):
    rows = standin.tensors(
        standin.SHAPES[geometry.lower()], True, standin.Quant.Q8_0, standin.Quant.Q4_K
    )
    shape = approximate_shape(listed(geometry, sum(map(standin.size, rows)), mtp=True))
    assert weights(shape) == pytest.approx(sum(math.prod(row[1]) for row in rows), rel=1e-4)
    assert shape.approximate
    assert len(shape.mtp_layers) == 1


def test_the_experts_share_is_that_of_a_published_file():
    shape = approximate_shape(listed("35B-A3B", 22_360_456_160))  # UD-Q4_K_XL
    experts_bytes = sum(t.size_bytes for t in shape.tensors if "_exps" in t.name)
    assert experts_bytes == pytest.approx(19_635_634_176, rel=0.005)


def test_the_starter_is_approximated_as_its_header_describes_it(starter):
    exact = shape_of([read_header(starter)])
    guess = approximate_shape(listed("starter", starter.stat().st_size))
    assert weights(guess) == pytest.approx(weights(exact), rel=0.001)
    assert replace(guess, tensors=exact.tensors, name=exact.name, approximate=False) == exact


def test_every_catalogue_model_has_a_shape_of_its_size():
    for model in (model for repository in catalogue() for model in repository.models):
        if (shape := approximate_shape(model)) is None:
            continue
        total_bytes = sum(tensor.size_bytes for tensor in shape.tensors)
        assert total_bytes == pytest.approx(model.size_bytes, rel=0.03), model.ref
        assert 1.4 < 8 * total_bytes / weights(shape) < 16.1, model.ref


def test_there_is_none_without_a_geometry_or_a_size():
    assert approximate_shape(listed(None, 10**9)) is None
    assert approximate_shape(listed("9B", None)) is None


@pytest.mark.parametrize("name", NOT_QWEN)
@needs_the_whole_log
def test_the_engine_takes_a_summary_for_a_model_and_gives_it_our_cache(
    name, tmp_path, llama_server
):
    geometry = geometries()[name]
    path = write_catalogue_model(tmp_path, name)
    log = architectures.engine_log(llama_server, path)
    assert "compute buffer size" in log, log[-1500:]
    logged_mib = sum(map(float, re.findall(r"llama_kv_cache: size = +([\d.]+) MiB", log)))
    ours = 0
    for layer in approximate_shape(listed(name, path.stat().st_size)).layers:
        cells = layer.window + architectures.UBATCH if layer.window else architectures.CONTEXT
        ours += (layer.key_values + layer.value_values) * math.ceil(cells / 256) * 256 * 2
    assert ours / 2**20 == pytest.approx(logged_mib, abs=0.1)
    summary = summary_of_file(path)
    assert summary["blocks"] == list(geometry.blocks)
    assert summary["kinds"] == [{k: list(d) for k, d in kind.items()} for kind in geometry.kinds]
