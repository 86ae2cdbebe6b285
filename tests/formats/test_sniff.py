import gzip
import pickle

import pytest

from preheat._errors import FormatError

from .helpers import gguf_file, parse, safetensors_file

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"


@pytest.mark.parametrize("path", ["m.safetensors", "m.gguf"])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (POINTER, r"Git LFS pointer \(126 bytes\).*git lfs pull"),
        (b"PK\x03\x04\0\0\x08\x08" + bytes(99), "zip archive.*never unpickles"),
        (pickle.dumps({"a": 1}, 2), "a pickle"),
        (gzip.compress(b"weights"), "gzip"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><html>Sign in</html>", "web page"),
        (b"<html>", "web page"),
        (b"<?xml version='1.0'?><Error><Code>NoSuchKey</Code></Error>", r"XML.*\(NoSuchKey\)"),
        (b'{"error":"Invalid credentials"}', "is text.*Invalid credentials"),
        (b"lmgg" + bytes(99), "older than GGUF"),
        (bytes(5000), "blank"),
        (bytes(range(200, 256)), "does not start"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_stands_in_for_weights_is_named(path, data, message):
    with pytest.raises(FormatError, match=f"{path} .*{message}"):
        parse(path, data)


@pytest.mark.parametrize("path", ["m.safetensors", "m.gguf", "m.bin", "m"])
def test_a_format_is_known_by_its_first_bytes(path):
    for data in (gguf_file(), safetensors_file({})):
        assert parse(path, data).size == len(data)


def test_another_format_has_no_header():
    with pytest.raises(FormatError, match=r"m\.bin is not"):
        parse("m.bin", bytes(range(200, 256)))
