"""A repository of full-size quants of the 35B, all holes, with a vocabulary of the real size."""

import hashlib

import gguf

from tests.rig import standin

LABELS = """
    UD-IQ1_M UD-IQ2_XXS UD-IQ2_M UD-Q2_K_XL UD-IQ3_XXS UD-IQ3_S Q3_K_S UD-Q3_K_M UD-Q3_K_XL
    UD-IQ4_XS UD-IQ4_NL Q4_0 UD-Q4_K_S MXFP4_MOE UD-Q4_K_M UD-Q4_K_XL Q4_1 UD-Q5_K_S UD-Q5_K_M
    UD-Q5_K_XL UD-Q6_K UD-Q6_K_XL Q8_0 UD-Q8_K_L UD-Q8_K_XL
"""


class _Writer(gguf.GGUFWriter):
    """Packs each long array once, and has as many merges as a real tokenizer."""

    def __init__(self, packed, merges):
        super().__init__(None, "qwen35moe")
        self._packed, self._merges = packed, merges

    def add_token_merges(self, _):
        super().add_token_merges(self._merges)

    def _pack_val(self, value, kind, add_vtype, sub_type=None):
        if kind != gguf.GGUFValueType.ARRAY or len(value) < 1000:
            return super()._pack_val(value, kind, add_vtype, sub_type)
        if value[-1] not in self._packed:
            self._packed[value[-1]] = super()._pack_val(value, kind, add_vtype, sub_type)
        return self._packed[value[-1]]


def write_quants(folder, count=25, vocabulary=248_320):
    """Sizes run from 12 to 38 GB. The vocabulary starts at another offset in each."""
    shape, packed, paths = standin.SHAPES["35b-a3b"], {}, []
    tokens = standin.vocabulary(vocabulary)
    merges = [f"left{n} right{n % 97}" for n in range(vocabulary)]
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        position = number * 24 // max(count - 1, 1)
        writer = _Writer(packed, merges)
        writer.add_description("A stand-in." * (number + 1))
        standin.describe(writer, shape, True, tokens)
        paths.append(folder / f"Stand-in-{LABELS.split()[position]}.gguf")
        rows = standin.sized(shape, True, 12 + position * 26 / 24)
        standin.write(writer, paths[-1], rows, lambda _: b"")
    return paths


def publish(hub, repo, paths):
    for path in paths:  # hashing hundreds of gigabytes of holes would take many minutes
        hub.add(repo, path.name, path, hashlib.sha256(path.name.encode()).hexdigest())
