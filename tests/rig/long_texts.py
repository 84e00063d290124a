"""Long documents of made-up prose, in which a test can plant a fact."""

import itertools
import random
import textwrap
import zlib

_COMMON = (
    "the of and to in a is that for it as with was on be by at this from or are which an not "
    "were has their been more will each other when about year work water town road house school "
    "field river market report council winter summer harvest bridge stone paper garden station"
)
_SYLLABLES = ("ba", "ton", "ri", "mel", "ka", "sor", "den", "lu", "vi", "par", "no", "gan", "te")


def pages_of_prose(pages, words=500, rare_words=30_000):
    """Return seeded pages whose words are as unevenly common as those of a real language."""
    chance = random.Random(7)
    made_up = map("".join, itertools.product(_SYLLABLES, repeat=4))
    vocabulary = [*_COMMON.split(), *itertools.islice(made_up, rare_words)]
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(vocabulary) + 1)))

    def sentence():
        return " ".join(chance.choices(vocabulary, cum_weights=weights, k=10)).capitalize() + "."

    return [" ".join(sentence() for _ in range(words // 10)) for _ in range(pages)]


def write_pdf(path, pages):
    """Write a PDF with these ASCII texts, one on each page."""
    kids = " ".join(f"{4 + 2 * number} 0 R" for number in range(len(pages)))
    objects = [
        b"<< /Type /Catalog /Pages 2 0 R >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>".encode(),
        b"<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>",
    ]
    for number, text in enumerate(pages):
        escaped = text.replace("\\", "\\\\").replace("(", "\\(").replace(")", "\\)")
        lines = "".join(f"({line}) Tj T*\n" for line in textwrap.wrap(escaped, 95))
        stream = zlib.compress(f"BT /F1 10 Tf 13 TL 60 780 Td\n{lines}ET".encode("ascii"))
        objects += [
            b"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 595 842] /Contents %d 0 R "
            b"/Resources << /Font << /F1 3 0 R >> >> >>" % (5 + 2 * number),
            b"<< /Length %d /Filter /FlateDecode >>\nstream\n%s\nendstream" % (len(stream), stream),
        ]
    content = bytearray(b"%PDF-1.4\n")
    table = b"xref\n0 %d\n0000000000 65535 f \n" % (len(objects) + 1)
    for number, body in enumerate(objects, 1):
        table += b"%010d 00000 n \n" % len(content)
        content += b"%d 0 obj\n%s\nendobj\n" % (number, body)
    end = b"trailer\n<< /Size %d /Root 1 0 R >>\nstartxref\n%d\n%%%%EOF\n"
    path.write_bytes(content + table + end % (len(objects) + 1, len(content)))
    return path
