import pytest

from fitroom.chat.attachments import document_attachment
from fitroom.chat.documents.files import MAX_FILE_BYTES, read_file
from fitroom.chat.documents.reading import parse_document
from fitroom.core.errors import FitroomError
from fitroom.core.task import Task
from tests.rig.holes import extend

FRENCH = "Le café coûte 3 €, et la crème brûlée est déjà prête.\nÀ bientôt !"
RUSSIAN = "Съешь же ещё этих мягких французских булок, да выпей чаю.\nЭто простая проверка."
CHINESE = "我明天去北京旅游，希望天气很好。\n这是一个简单的测试文件。"


def document(name, raw, task):
    return document_attachment(parse_document(name, raw, task))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((FRENCH, name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252")),
        (RUSSIAN, "cp1251"),
        (CHINESE, "gbk"),
        (CHINESE, "utf-16"),
    ],
)
def test_text_is_read_however_it_was_saved(text, encoding):
    file = document("notes", text.replace("\n", "\r\n").encode(encoding), Task())
    assert file.data.decode() == text
    assert file.tokens > 0


def test_a_stray_nul_does_not_make_a_short_text_binary():
    assert document("log", b"one\0 line", Task()).data == b"one line"


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b" \n", "empty"),
        (lambda: bytes(range(256)) * 8, "not text"),
        (lambda: b"a" * 9_000_000, "limit of 8 MB"),
    ],
)
def test_what_cannot_be_attached_says_why(make, cause):
    with pytest.raises(FitroomError, match=f"^file cannot be attached: .*{cause}"):
        document("file", make(), Task())


def test_folders_and_huge_files_are_refused_unread(tmp_path):
    extend(tmp_path / "huge", MAX_FILE_BYTES + 1)
    for path, cause in ((tmp_path, "not a file"), (tmp_path / "huge", "limit of 100 MB")):
        with pytest.raises(FitroomError, match=cause):
            read_file(path)


def test_utf_8_that_is_cut_mid_character_is_still_utf_8():
    file = document("cut.log", CHINESE.encode()[:-1], Task())
    assert (file.data.decode(), file.encoding) == (f"{CHINESE[:-1]}\ufffd", None)
