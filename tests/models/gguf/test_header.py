import os
import struct
import tracemalloc

import gguf
import pytest
from gguf import GGUFValue, GGUFValueType
from hypothesis import given, settings
from hypothesis import strategies as st

from fitroom.core.errors import FitroomError
from fitroom.models.gguf.header import Landmark, Skipped, parse_header, read_header
from fitroom.models.gguf.shape import shape_of
from fitroom.models.gguf.types import BY_NUMBER
from tests.rig.gguf_files import write_gguf

WORDS = [f"wörd{n}" * (n % 7) for n in range(30_000)]
TENSORS = [("token_embd.weight", (256, 8), "Q4_K"), ("blk.0.attn_norm.weight", (256,), "F32")]


class Bytes:
    """A file in memory, followed by zeros up to `size_bytes`, that counts what is read."""

    name = "model.gguf"

    def __init__(self, content, size_bytes=None):
        self.content, self.size_bytes, self.bytes_read = content, size_bytes or len(content), 0

    def read(self, offset, length):
        length = max(min(length, self.size_bytes - offset), 0)
        self.bytes_read += length
        return self.content[offset : offset + length].ljust(length, b"\0")


def text(value):
    return struct.pack("<Q", len(value)) + value


def start(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def array(key, kind, count):
    return text(key) + struct.pack("<IIQ", 9, kind, count)


def tensor(name, dims, kind, offset):
    return text(name) + struct.pack(f"<I{len(dims)}QIQ", len(dims), *dims, kind, offset)


def refusal(source):
    with pytest.raises(FitroomError) as caught:
        parse_header(source)
    return caught.value


def assert_agrees_with_the_gguf_package(path):
    ours, theirs = read_header(path), gguf.GGUFReader(path)
    expected = {k: f.contents() for k, f in theirs.fields.items() if not k.startswith("GGUF.")}
    assert ours.metadata.keys() == expected.keys()
    for key, value in ours.metadata.items():
        if isinstance(value, Skipped):
            assert len(value) == len(expected[key])
        else:
            assert (list(value) if isinstance(value, tuple) else value) == expected[key]
    assert [
        (t.name, t.dims, t.type, t.size_bytes, ours.data_offset + offset)
        for t, offset in zip(ours.tensors, ours.offsets, strict=True)
    ] == [
        (t.name, tuple(t.shape), t.tensor_type.name, t.n_bytes, t.data_offset)
        for t in theirs.tensors
    ]


def test_a_stand_in_and_its_projector_read_as_in_the_gguf_package(tiny):
    assert_agrees_with_the_gguf_package(tiny)
    assert_agrees_with_the_gguf_package(tiny.with_name("mmproj.gguf"))


SCALARS = {
    GGUFValueType.UINT8: st.integers(0, 255),
    GGUFValueType.INT8: st.integers(-128, 127),
    GGUFValueType.UINT16: st.integers(0, 2**16 - 1),
    GGUFValueType.INT16: st.integers(-(2**15), 2**15 - 1),
    GGUFValueType.UINT32: st.integers(0, 2**32 - 1),
    GGUFValueType.INT32: st.integers(-(2**31), 2**31 - 1),
    GGUFValueType.UINT64: st.integers(0, 2**64 - 1),
    GGUFValueType.INT64: st.integers(-(2**63), 2**63 - 1),
    GGUFValueType.FLOAT32: st.floats(width=32, allow_nan=False),
    GGUFValueType.FLOAT64: st.floats(allow_nan=False),
    GGUFValueType.BOOL: st.booleans(),
    GGUFValueType.STRING: st.text(min_size=1),
}


@st.composite
def values(draw):
    kind = draw(st.sampled_from(list(SCALARS)))
    if draw(st.booleans()):
        return GGUFValue(draw(SCALARS[kind]), kind)
    items = draw(st.lists(SCALARS[kind], min_size=1, max_size=4)) * draw(st.sampled_from([1, 400]))
    return GGUFValue(items, GGUFValueType.ARRAY, kind)


IN_THE_PACKAGE = {n: kind for n, kind in BY_NUMBER.items() if kind.name != "Q2_0"}  # too new


@settings(max_examples=30)
@given(
    metadata=st.dictionaries(st.text(min_size=1, max_size=12), values(), max_size=4),
    types=st.lists(st.sampled_from([kind.name for kind in IN_THE_PACKAGE.values()]), max_size=6),
    alignment=st.sampled_from([None, 8, 4096]),
)
def test_any_valid_file_reads_as_in_the_gguf_package(tmp_path_factory, metadata, types, alignment):
    tensors = [(f"t{n}", (512, *range(1, n % 4 + 1)), kind) for n, kind in enumerate(types)]
    path = tmp_path_factory.mktemp("valid") / "model.gguf"
    assert_agrees_with_the_gguf_package(write_gguf(path, "llama", metadata, tensors, alignment))


def test_the_tensor_types_are_those_of_the_gguf_package():
    for number, kind in IN_THE_PACKAGE.items():
        theirs = gguf.GGMLQuantizationType(number)
        assert kind == (theirs.name, *gguf.GGML_QUANT_SIZES[theirs])


def test_a_type_newer_than_fitroom_takes_the_room_that_the_file_gives_it():
    rows = [tensor(b"a", (256,), 77, 0), tensor(b"b", (8,), 0, 96), tensor(b"c", (256,), 77, 128)]
    header = parse_header(Bytes(start(3) + b"".join(rows), 128 + 128 + 64))
    assert [(t.type, t.size_bytes) for t in header.tensors] == [
        ("type 77", 96),
        ("F32", 32),
        ("type 77", 64),
    ]


@pytest.mark.parametrize(
    ("content", "code", "words"),
    [
        (b"", "not_gguf", "it is empty"),
        (b"<!DOCTYPE html><p>Sign in", "not_gguf", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "not_gguf", "Git LFS pointer"),
        (struct.pack("<Q", 100) + b'{"a":1}', "not_gguf", "safetensors"),
        (start(version=1), "unsupported_gguf", "version 1"),
        (start(version=3 << 24), "unsupported_gguf", "big-endian"),
        (start(keys=1), "truncated_gguf", "ends inside its header"),
        (start(1) + tensor(b"a", (64,), 0, 0), "truncated_gguf", "has 57 of its 320 bytes"),
        (start(2) + tensor(b"a", (8,), 0, 0) + tensor(b"a", (8,), 0, 32), "bad_gguf", "same name"),
        (start(2) + tensor(b"a", (9,), 0, 0) + tensor(b"b", (8,), 0, 32), "bad_gguf", "runs into"),
        (start(keys=1) + text(b"general.alignment") + struct.pack("<II", 4, 0), "bad_gguf", "two"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, content, code, words):
    (path := tmp_path / "张 三.gguf").write_bytes(content)
    with pytest.raises(FitroomError, match=words) as caught:
        read_header(path)
    assert caught.value.code == code
    assert str(path) in caught.value.message


def test_what_is_no_file_is_refused_without_waiting(tmp_path):
    paths = [tmp_path, tmp_path / "absent.gguf"]
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe.gguf")
        paths.append(tmp_path / "pipe.gguf")
    for path in paths:
        with pytest.raises(FitroomError, match=r"is not a file|Cannot read"):
            read_header(path)


ABSURD = {
    "tensors": start(tensors=2**60),
    "keys": start(keys=2**60),
    "keys within the limit, then zeros": start(keys=9000),
    "key length": start(keys=1) + struct.pack("<Q", 2**40),
    "string length": start(keys=1) + text(b"k") + struct.pack("<IQ", 8, 2**34),
    "numbers": start(keys=1) + array(b"k", 10, 2**32),
    "strings": start(keys=1) + array(b"k", 8, 2**31),
    "string in an array": start(keys=1) + array(b"k", 8, 5000) + text(b"") + b"\xff" * 8,
    "nested arrays": start(keys=1) + array(b"k", 9, 1) + struct.pack("<IQ", 9, 1) * 5000,
    "many short arrays": start(keys=400)
    + b"".join(array(b"k%d" % n, 0, 1000) + bytes(1000) for n in range(400)),
    "rank": start(1) + text(b"t") + struct.pack("<I", 2**31),
    "dimensions": start(1) + tensor(b"t", (2**32,) * 4, 0, 0),
    "offset": start(1) + tensor(b"t", (8,), 0, 2**63),
}


@pytest.mark.parametrize("name", ABSURD)
def test_absurd_claims_in_a_huge_file_are_refused_after_little_reading(name):
    source = Bytes(ABSURD[name], 50_000_000_000)
    tracemalloc.start()
    try:
        assert refusal(source).code == "bad_gguf"
        assert tracemalloc.get_traced_memory()[1] < 20_000_000
    finally:
        tracemalloc.stop()
    assert source.bytes_read < 1_000_000


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    metadata = {
        "qwen35.block_count": 2,
        "qwen35.nextn_predict_layers": 1,
        "qwen35.embedding_length": 256,
        "qwen35.attention.head_count": [4, 2],
        "qwen35.full_attention_interval": 1,
        "split.count": 1,
        "tokenizer.ggml.tokens": ["a", "b"],
    }
    tensors = [*TENSORS, ("blk.1.nextn.enorm.weight", (256,), "F32")]
    path = write_gguf(tmp_path_factory.mktemp("sound") / "model.gguf", "qwen35", metadata, tensors)
    return path.read_bytes()


def test_a_file_cut_anywhere_is_refused(sound):
    data_offset = parse_header(Bytes(sound)).data_offset
    for length in [*range(4, data_offset + 1), len(sound) - 1]:
        assert refusal(Bytes(sound[:length])).code == "truncated_gguf"


SPLICES = st.one_of(
    st.binary(min_size=1, max_size=8),
    st.sampled_from([0, 1, 8, 9, 2**31, 2**32 - 1, 2**63, 2**64 - 1]).map(struct.Struct("<Q").pack),
    st.integers(0, 13).map(struct.Struct("<I").pack),
)


@settings(max_examples=600)
@given(edits=st.lists(st.tuples(st.integers(4, 600), SPLICES), min_size=1, max_size=3))
def test_a_mutated_header_gives_a_shape_or_a_clear_error(sound, edits):
    content = bytearray(sound)
    for offset, splice in edits:
        content[offset : offset + len(splice)] = splice
    try:
        shape = shape_of([parse_header(Bytes(bytes(content)))])
    except FitroomError as error:
        assert "model.gguf" in error.message
    else:
        assert shape.layers
        assert shape.context_length > 0


def quant(tmp_path, name, words=WORDS):
    metadata = {"general.name": name, "tokenizer.ggml.tokens": words, "after": "the end"}
    return Bytes(write_gguf(tmp_path / name, "llama", metadata, TENSORS).read_bytes())


def test_a_vocabulary_that_was_met_before_is_jumped_over(tmp_path):
    landmarks, first, second = {}, quant(tmp_path, "Q4"), quant(tmp_path, "a longer name")
    parse_header(first, landmarks)
    header = parse_header(second, landmarks)
    assert second.bytes_read < first.bytes_read / 10
    assert header == parse_header(second)


@pytest.mark.parametrize("change", ["x" * 40_000, "", "wörd2"])
def test_another_vocabulary_of_the_same_length_is_read_in_full(tmp_path, change):
    landmarks, other = {}, quant(tmp_path, "other", [WORDS[0], change, *WORDS[2:]])
    parse_header(quant(tmp_path, "Q4"), landmarks)
    assert parse_header(other, landmarks) == parse_header(other)


def test_a_jump_that_lands_on_a_likeness_is_taken_back(tmp_path):
    landmarks, source = {}, quant(tmp_path, "Q4", ["same"] * 5000)
    expected = parse_header(source, landmarks)
    ((label, known),) = landmarks.items()
    landmarks[label] = Landmark(known.size_bytes - 100 * len(text(b"same")), known.tail)
    assert parse_header(source, landmarks) == expected
    assert landmarks[label] == known
