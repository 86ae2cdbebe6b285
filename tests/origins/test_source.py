from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preheat._errors import NotFoundError, UsageError
from preheat._origins import parse_destination, parse_source
from tests.origins.helpers import everything_in

SHA, PIN = "ab12" * 10, "cd34" * 8
HUB = "hf://org/name"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    (tmp_path / "here" / "llama").mkdir(parents=True)
    (tmp_path / "here" / "llama" / "weights").touch()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("HF_ENDPOINT", "https://mirror.test/hub/")


def parts(source):
    return source.base, source.path, source.revision, source.variant


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("org/name", (HUB, "", "", "")),
        (" 'HF://org/name/'\n", (HUB, "", "", "")),
        ("gpt2", ("hf://gpt2", "", "", "")),
        ("gpt2@v1/onnx", ("hf://gpt2", "onnx", "v1", "")),
        ("llama/name", ("hf://llama/name", "", "", "")),
        ("hf.co/org/name:Q4_K_M", (HUB, "", "", "Q4_K_M")),
        ("hf.co/org/name@refs/pr/1", (HUB, "", "refs/pr/1", "")),
        ("hf://org/name@/tree/a", (HUB, "tree/a", "", "")),
        ("hf://org/name@v1:Q4_K_M", (HUB, "", "v1", "Q4_K_M")),
        ("hf://org/name@v1/sub:fp16", (HUB, "sub", "v1", "fp16")),
        ("hf://org/name:fp16/sub", (HUB, "sub", "", "fp16")),
        (f"org/name@{SHA.upper()}/a/b.gguf", (HUB, "a/b.gguf", SHA, "")),
        ("hf://org/name@refs/pr/1/unet", (HUB, "unet", "refs/pr/1", "")),
        ("hf://org/name@refs/pr/1:Q8_0", (HUB, "", "refs/pr/1", "Q8_0")),
        ("hf://org/name@refs%2Fpr%2F1", (HUB, "", "refs/pr/1", "")),
        ("hf://org/name@my%2Fbranch/unet", (HUB, "unet", "my/branch", "")),
        ("hf://org/name/l/{layer_id}.safetensors", (HUB, "l/{layer_id}.safetensors", "", "")),
        ("https://huggingface.co/org/name?library=x#usage", (HUB, "", "", "")),
        ("huggingface.co/org/name/tree/main/sub", (HUB, "sub", "main", "")),
        ("huggingface.co/gpt2/tree/main", ("hf://gpt2", "", "main", "")),
        ("https://hf.co/org/name/blob/refs%2Fpr%2F2/a%20b.bin", (HUB, "a b.bin", "refs/pr/2", "")),
        ("https://hf.co/org/name/resolve/v1/a.gguf?download=true", (HUB, "a.gguf", "v1", "")),
        ("https://mirror.test/hub/org/name", (HUB, "", "", "")),
        ("https://mirror.test/hub/org/name/resolve/v1/a.gguf", (HUB, "a.gguf", "v1", "")),
        ("https://mirror.test/hub/x/a.gguf", ("https://mirror.test/hub/x", "a.gguf", "", "")),
        ("S3A://b/p/", ("s3://b/p", "", "", "")),
        ("s3://b", ("s3://b", "", "", "")),
        ("s3://b/llama-3.1", ("s3://b/llama-3.1", "", "", "")),
        ("s3://b/p.bin/", ("s3://b/p.bin", "", "", "")),
        ("s3://b/run:v2/", ("s3://b/run:v2", "", "", "")),
        ("s3://b/12:30", ("s3://b/12:30", "", "", "")),
        ("s3://b/run:v2/me@x/a.bin", ("s3://b/run:v2/me@x", "a.bin", "", "")),
        (f"gcs://b/p:Q4_0@{PIN}", ("gs://b/p", "", PIN, "Q4_0")),
        (f"gs://b/p/a.gguf@{PIN}", ("gs://b/p", "a.gguf", PIN, "")),
        ("s3://b/l/{layer_id}.safetensors", ("s3://b/l", "{layer_id}.safetensors", "", "")),
        ("s3://b/l/n{layer_id}/w.safetensors", ("s3://b/l", "n{layer_id}/w.safetensors", "", "")),
        ("abfss://c@acct.dfs.core.windows.net/p", ("az://c@acct/p", "", "", "")),
        ("HTTPS://Host:443/a%20b/c%20d.xyz", ("https://host/a%20b", "c d.xyz", "", "")),
        ("http://[::1]:80/a b/v1.x/", ("http://[::1]/a%20b/v1.x", "", "", "")),
        ("http://host:81/qwen2.5-0.5b", ("http://host:81/qwen2.5-0.5b", "", "", "")),
        ("http://host/%7Blayer_id%7D/w.bin", ("http://host", "{layer_id}/w.bin", "", "")),
        ("http://host/o/m%2Fa.gguf?alt=media", ("http://host/o", "m%2Fa.gguf", "", "")),
        ("s3://b/p /", ("s3://b/p ", "", "", "")),
        (f"http://me:pw@host/a.gguf?v=1@{PIN}", ("http://host", "a.gguf", PIN, "")),
        (f"http://host/:Q4_0@{PIN}", ("http://host", "", PIN, "Q4_0")),
    ],
)
def test_forms_that_people_type(text, expected):
    source = parse_source(text)
    assert parts(source) == expected
    assert parse_source(str(source)) == source


def test_local_forms(monkeypatch):
    folder = str(Path("llama").absolute())
    monkeypatch.setenv("HOME", str(Path.cwd()))
    Path("odd:name").mkdir()
    for text, expected in {
        "llama/": (folder, "", "", ""),
        Path("llama"): (folder, "", "", ""),
        "~/llama": (folder, "", "", ""),
        "./llama/../llama": (folder, "", "", ""),
        f"file://{folder}/weights": (folder, "weights", "", ""),
        f"llama:Q4_0@{PIN}": (folder, "", PIN, "Q4_0"),
        f"llama/{{layer_id}}/w.bin@{PIN}": (folder, "{layer_id}/w.bin", PIN, ""),
        "odd:name": (str(Path("odd:name").absolute()), "", "", ""),
        "/": ("/", "", "", ""),
    }.items():
        source = parse_source(text)
        assert (source.scheme, parts(source)) == ("local", expected)
        assert parse_source(str(source)) == source


@pytest.mark.parametrize(
    "text", ["./no", "/no/such", "~/no", "no.gguf", "llama/no.gguf", Path("org/name"), "file:///no"]
)
def test_a_missing_path_is_not_taken_for_a_repo(text):
    with pytest.raises(NotFoundError, match="does not exist"):
        parse_source(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("  ", "empty"),
        (None, "string or a path"),
        ("ftp://me:SECRET@host/a", "ftp://"),
        ("hf://", "hf://org/name"),
        ("my model", "hf://org/name"),
        ("hf://me:SECRET@org/name", "hf://org/name"),
        ("hf://datasets/org/name", "not its datasets"),
        ("https://huggingface.co/spaces/org/name", "not its spaces"),
        ("hf://org/name/../other", r"`\.\.`"),
        ("s3://b/p/../q", r"`\.\.`"),
        ("https://host/%2E%2E/a.bin?token=SECRET", r"`\.\.`"),
        ("s3://key:SECRET@b/p", "no credential"),
        ("s3://key:SECRET/more@b/p", "no credential"),
        ("az://c/p?sig=SECRET", "no credential"),
        ("s3://", "bucket"),
        ("https://me:SECRET/x@host/a.bin", "host and port"),
        ("host.test/a.bin?token=SECRET", "scheme"),
        ("me:SECRET@host.test/a.bin", "scheme"),
        ("https://host/a\nSECRET", "control character"),
        ("hf://org/name@caf\udce9", "UTF-8"),
        ("s3://b/caf\udce9", "UTF-8"),
        ("https://host/a.bin?token=SECRET\udce9", "UTF-8"),
        ("./\ud800/../a", "UTF-8"),
        ("file:///a%00/../b", "%00"),
        pytest.param("a" * 100_000, "characters long", id="long"),
    ],
)
def test_a_bad_source_is_explained_and_not_echoed(text, message):
    with pytest.raises(UsageError, match=message) as caught:
        parse_source(text)
    assert "SECRET" not in everything_in(caught.value)


@pytest.mark.parametrize(
    "query",
    [
        "X-Amz-Signature=SECRET&X-Amz-Date=1",
        "X-Goog-Signature=SECRET",
        "sv=1&se=2&sp=r&sig=SECRET",
        "Expires=1&Policy=2&Signature=SECRET&Key-Pair-Id=3",
        "token=SECRET&download=true",
    ],
)
def test_credentials_are_no_part_of_a_source_identity(query):
    source = parse_source(f"https://me:SECRET@host/a.gguf?{query}")
    assert source == parse_source("https://host/a.gguf")
    assert str(source) == source.name == "https://host/a.gguf"
    assert "SECRET" not in repr(source)


def test_other_parameters_tell_files_apart_without_showing():
    one = parse_source("https://host/a.gguf?id=SECRET&v=1&token=a")
    assert one == parse_source("https://host/a.gguf?token=b&v=1&id=SECRET")
    assert one.name != parse_source("https://host/a.gguf?id=SECRET&v=2").name
    assert "SECRET" not in f"{one} {one!r} {one.name}"
    assert parse_source(str(one.at(PIN))) == one.at(PIN)


def test_names_and_pins():
    assert parse_source("org/name@v1/sub:Q4_0").name == HUB
    assert parse_source(f"s3://b/p/a.gguf@{PIN}").name == "s3://b/p/a.gguf"
    assert parse_source(HUB).at(SHA).is_pinned
    assert parse_source("s3://b").at(PIN).is_pinned
    assert not parse_source(HUB).at(PIN).is_pinned
    assert not parse_source(HUB).is_pinned


@pytest.mark.parametrize("text", [f"{HUB}@v1", "gpt2", "s3://b/p", "https://host/p/?v=1", "."])
@pytest.mark.parametrize("path", ["", "llama", "llama/a b.gguf"])
def test_within_gives_a_source_to_paste(text, path):
    Path("llama/a b.gguf").touch()
    source = parse_source(text)
    inner = source.within(path, "Q4_0")
    assert parse_source(str(inner)) == inner
    assert (inner.join(inner.path), inner.variant) == (source.join(path), "Q4_0")


PIECES = [*"ab1/:@.%?#= ", "..", ".bin", "{layer_id}", PIN, "refs/pr/1", "%2F", "tree", "é"]


@settings(derandomize=True)
@given(
    st.sampled_from(["hf://", "hf://o/n", "s3://b/", "az://", "https://h/", "hf.co/o/", "x"]),
    st.lists(st.sampled_from(PIECES), max_size=6).map("".join),
)
def test_any_text_is_refused_or_parses_back(start, rest):
    try:
        source = parse_source(start + rest)
    except (UsageError, NotFoundError):
        return
    assert parse_source(str(source)) == source


def test_a_destination_is_a_folder_that_need_not_exist():
    assert parts(parse_destination("org/name")) == (str(Path("org/name").absolute()), "", "", "")
    assert parts(parse_destination("s3://b/out.gguf")) == ("s3://b/out.gguf", "", "", "")
    for text in ("llama/weights", HUB, "https://host/out/"):
        with pytest.raises(UsageError, match="folder"):
            parse_destination(text)
