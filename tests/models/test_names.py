from pathlib import PurePosixPath, PureWindowsPath

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fitroom.core.errors import FitroomError
from fitroom.core.model import ModelFile
from fitroom.models.catalogue import catalogue, mtp_advice
from fitroom.models.geometry import approximate_shape
from fitroom.models.hub.address import Address, parse_address
from fitroom.models.hub.listing import FileListing, group_files, match_model
from fitroom.models.names import is_safe, read_name


def quants(*names):
    files = tuple(ModelFile(name, 100 if "mtp" in name.lower()[:4] else 10_000) for name in names)
    return group_files(FileListing("o/r", files))


@pytest.mark.parametrize(
    ("name", "quant"),
    [
        ("Qwen3.6-35B-A3B-UD-Q4_K_XL.gguf", "UD-Q4_K_XL"),
        ("Qwen3.6-35B-A3B-UD-IQ4_NL_XL.gguf", "UD-IQ4_NL_XL"),
        ("Qwen3.6-35B-A3B-MXFP4_MOE.gguf", "MXFP4_MOE"),
        ("Qwen_Qwen3.6-35B-A3B-Q6_K_L.gguf", "Q6_K_L"),
        ("Qwen_Qwen3.6-35B-A3B-bf16/Qwen_Qwen3.6-35B-A3B-bf16-00001-of-00002.gguf", "BF16"),
        ("Qwen3.6-35B-A3B-APEX-MTP-I-Mini.gguf", "APEX-I-Mini"),
        ("Qwen3.6-35B-A3B-APEX-Balanced.gguf", "APEX-Balanced"),
        ("gpt-oss-20b-mxfp4.gguf", "MXFP4"),
        ("llama-2-7b.i1-IQ2_XXS.GGUF", "IQ2_XXS"),
        ("model_q4_0_4_8.gguf", "Q4_0_4_8"),
        ("Pebble-F16-Q5_K_M-imatrix.gguf", "Q5_K_M"),
        ("Q8_0/weights.gguf", "Q8_0"),
        ("weights.gguf", None),
    ],
)
def test_publishers_names_give_their_quant(name, quant):
    assert (read_name(name).quant, read_name(name).role) == (quant, "model")


def test_companions_are_paired_by_precision():
    small, large = quants(
        *("P-Q4_K_M.gguf", "P-Q8_0.gguf", "mtp-P-Q4_0.gguf", "MTP/P-Q8_0-MTP.gguf"),
        *("mmproj-F32.gguf", "mmproj-BF16.gguf", "mmproj-F16.gguf"),
    ).models
    assert (small.mtp_head.name, large.mtp_head.name) == ("mtp-P-Q4_0.gguf", "MTP/P-Q8_0-MTP.gguf")
    assert small.projector.name == "mmproj-F16.gguf"


def test_in_a_repository_of_several_models_each_has_its_own_label_and_projector():
    models = quants(
        *("P-2B-Q4_0.gguf", "P-9B-Q4_0.gguf", "Q-1B-Q8_0.gguf"),
        *("mmproj-P-9B-f16.gguf", "mmproj-P-2B-f16.gguf"),
    ).models
    assert [(model.quant, model.projector and model.projector.name) for model in models] == [
        ("P-2B-Q4_0", "mmproj-P-2B-f16.gguf"),
        ("P-9B-Q4_0", "mmproj-P-9B-f16.gguf"),
        ("Q8_0", None),
    ]


@pytest.mark.parametrize(
    ("pick", "quant"),
    [
        ("q4_k_m", "Q4_K_M"),
        ("ud-q4_k_m", "UD-Q4_K_M"),
        ("Q2_K_XL", "UD-Q2_K_XL"),
        ("i-mini", "APEX-I-Mini"),
        ("APEX-MTP-I-Mini", "APEX-I-Mini"),
        ("p-ud-q2_k_xl.gguf", "UD-Q2_K_XL"),
        ("big/P-BF16-00002-of-00002.gguf", "BF16"),
        ("big", "BF16"),
        ("Q4", None),
    ],
)
def test_a_quant_is_picked_by_label_file_or_folder(pick, quant):
    models = quants(
        *("P-Q4_K_M.gguf", "P-UD-Q4_K_M.gguf", "P-UD-Q2_K_XL.gguf", "P-APEX-MTP-I-Mini.gguf"),
        *("big/P-BF16-00001-of-00002.gguf", "big/P-BF16-00002-of-00002.gguf"),
    ).models
    assert getattr(match_model(models, pick), "quant", None) == quant


@given(st.lists(st.sampled_from([*"/\\.: a", "..", "C:", "nul", "\0", "é"])).map("".join))
def test_a_safe_name_stays_in_its_folder_on_every_system(name):
    if is_safe(name):
        for root in (PurePosixPath("/models"), PureWindowsPath("D:/models")):
            assert (root / name).parts == (*root.parts, *name.split("/"))
            assert ".." not in (root / name).parts


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("Own/Repo-GGUF", Address("Own/Repo-GGUF")),
        ("o/r:Q4_K_M", Address("o/r", pick="Q4_K_M")),
        ("o/r@v2:Q4_K_M", Address("o/r", "v2", "Q4_K_M")),
        ("hf.co/o/r:Q8_0", Address("o/r", pick="Q8_0")),
        ("hf://o/r/d/m.gguf", Address("o/r", pick="d/m.gguf")),
        ("huggingface.co/o/r/", Address("o/r")),
        ("HTTPS://HuggingFace.co/o/r/TREE/MAIN", Address("o/r")),
        ("https://huggingface.co/o/r/tree/main/BF16", Address("o/r", pick="BF16")),
        ("https://huggingface.co/o/r/blob/main/a%20b.gguf", Address("o/r", pick="a b.gguf")),
        ("https://hf.co/o/r/resolve/main/m.gguf?download=true", Address("o/r", pick="m.gguf")),
        ("https://hf.co/o/r/blob/refs%2Fpr%2F7/m.gguf", Address("o/r", "refs/pr/7", "m.gguf")),
        ("https://huggingface.co/o/r?show_file_info=m.gguf", Address("o/r", pick="m.gguf")),
        ("https://huggingface.co/o/r/discussions/12#abc", Address("o/r")),
        ("http://127.0.0.1:1/hub/o/r/blob/main/m.gguf", Address("o/r", pick="m.gguf")),
        ("models/m.gguf", None),
        ("C:\\models\\m.gguf", None),
        ("../x", None),
        ("qwen 35b", None),
    ],
)
def test_addresses_are_read_as_a_browser_shows_them(text, address):
    assert parse_address(text, "http://127.0.0.1:1/hub") == address


@pytest.mark.parametrize(
    "text", ["https://example.org/o/r", "https://hf.co/datasets/o/r", "hf.co/o", "https://[x"]
)
def test_other_addresses_are_refused(text):
    with pytest.raises(FitroomError, match="not the address of a model"):
        parse_address(text)


def test_the_catalogue_can_be_planned_offline_where_a_geometry_is_known():
    headline, *_ = catalogue()
    assert headline.ref == "unsloth/Qwen3.6-35B-A3B-MTP-GGUF"
    usual = match_model(headline.models, "UD-Q4_K_M")
    assert (usual.size_bytes, usual.kl_mean, usual.mtp_expected) == (22663387424, 0.013818, True)
    assert dict(usual.sampling)["thinking"].presence_penalty == 1.5
    unread = {each.title for each in catalogue() if not all(map(approximate_shape, each.models))}
    assert unread == {
        "Flint",
        "Inkling-2-Mini",
        "Qwen3.8-Flash-Next",
        "Qwen3-Embedding-0.6B",
        "Qwen3-Reranker-0.6B",
    }


def test_the_plain_repository_points_to_the_one_with_a_head():
    plain = next(each for each in catalogue() if each.ref == "unsloth/Qwen3.6-35B-A3B-GGUF")
    assert "unsloth/Qwen3.6-35B-A3B-MTP-GGUF has one" in plain.notes[0]
    assert mtp_advice(catalogue()[0].models[0]) is None
