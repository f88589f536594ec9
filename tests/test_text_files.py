"""Unicode is read as it is, and any other encoding only when it is named."""

import pytest

from raysharded import InputError
from raysharded.text_files import read_text

LEGACY = {"gbk": "你好世界", "cp1251": "Привет", "cp1252": "café “x”", "shift_jis": "こんにちは"}


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (path := tmp_path / "a.txt").write_bytes(content)
        return str(path)

    return save


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_unicode_needs_no_name(saved, encoding, mark):
    name = saved(f"{mark}a é\r\n翻译\r😀\n".encode(encoding))
    assert read_text(name) == read_text(name, encoding=encoding) == "a é\n翻译\n😀\n"


@pytest.mark.parametrize("encoding", LEGACY)
def test_a_legacy_encoding_is_refused_until_it_is_named(saved, encoding):
    name = saved((text := f"one\n{LEGACY[encoding]}\n").encode(encoding))
    with pytest.raises(InputError, match=r"a\.txt, line 2: not text in utf-8.*--encoding"):
        read_text(name)
    assert read_text(name, encoding=encoding) == text


@pytest.mark.parametrize("encoding", ["klingon", "hex", "rot13", "undefined", "a\0b"])
def test_a_name_that_is_no_text_encoding(saved, encoding):
    with pytest.raises(InputError, match=r"--encoding .* is not a known text encoding"):
        read_text(saved(b"abcd"), encoding=encoding)


def test_a_wrong_encoding_is_named(saved):
    with pytest.raises(InputError, match="line 1: not text in ascii"):
        read_text(saved("é".encode()), encoding="ascii")
    with pytest.raises(InputError, match="line 1: not text in cp1252"):
        read_text(saved(b"\x81"), encoding="cp1252")
