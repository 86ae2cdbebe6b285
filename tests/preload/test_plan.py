import json
import re

import pytest

from preheat._errors import FormatError, NotFoundError, PreheatWarning
from preheat._plans.plan import Plan, PlannedModel
from preheat._plans.planfile import MAX_PLAN_SIZE, read_plan
from preheat._selection import Selection

CLEAN = """\
max_size: 80GB          # or 20%
models:
  - source: hf://org/chat
    share: 0.6
  - source: s3://ml-models/bigmodel/layers/{layer_id}.safetensors
    share: 0.3
    layers: 8:16
  - source: hf://org/café
    whole: true
"""
MEANING = Plan(
    (
        PlannedModel("hf://org/chat", 0.6),
        PlannedModel(
            "s3://ml-models/bigmodel/layers/{layer_id}.safetensors",
            0.3,
            Selection.of(layers=range(8, 16)),
        ),
        PlannedModel("hf://org/café", whole=True),
    ),
    80 * 10**9,
)
SAVED = {
    "clean": CLEAN.encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "a comment in cp1252": CLEAN.encode() + "# café".encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "a tab for two spaces": CLEAN.replace("  ", "\t"),
    "a tab for four spaces": CLEAN.replace("    ", "\t"),
    "a tab after colons": CLEAN.replace(": ", ":\t"),
    "no-break spaces": CLEAN.replace(" ", "\u00a0"),
    "letter case": re.sub(r"\w+: |models:\n|true", lambda m: m[0].upper(), CLEAN).replace(
        "GB", "gb"
    ),
    "word breaks": CLEAN.replace("max_size", "Max Size"),
    "decimal commas": CLEAN.replace("0.", "0,"),
    "percentages": CLEAN.replace("0.6", "60%").replace("0.3", "30 %"),
    "quotes": CLEAN.replace("8:16", "'8:16'").replace("0.6", '"0.6"').replace("true", "yes"),
    "a list of layers": CLEAN.replace("8:16", "[8:16]"),
    "yaml 1.1": "%YAML 1.1\n---\n" + CLEAN + "...\n",
    "a merge key": CLEAN.replace("share: 0.6", "<<: {share: 0.6, source: other}"),
}


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "plan.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_plan(path)

    return read


@pytest.mark.parametrize("how", SAVED)
def test_a_plan_means_the_same_however_it_was_saved(read, how):
    assert read(SAVED[how]) == MEANING


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("share: 0.6", "shares: 0.6", 4, "unknown key `shares`"),
        ("max_size", "budget", 1, "unknown key `budget`"),
        ("0.6", "60", 4, "Write 60%"),
        ("0.6", "-0.6", 4, "Cannot read share"),
        ("0.6", "nan", 4, "Cannot read share"),
        ("0.6", "[1, 2]", 4, "got `array`"),
        ("80GB", "lots", 1, "Cannot read max_size"),
        ("80GB", "120%", 1, "more than the whole"),
        ("8:16", "16:8", 7, "range is empty"),
        ("8:16", "8-15", 7, "write 8:16"),
        ("8:16", "8:", 7, "needs quotes"),
        ("layers: 8:16", "names: *.mlp.*", 7, "needs quotes"),
        ("share: 0.3", "stage: 0/2", 7, "not both"),
        ("share: 0.3", "whole: true", 6, "takes every file"),
        ("8:16", "", 7, "`layers` has no value"),
        ("true", "maybe", 9, "true or false"),
        ("share: 0.6", "share:0.6", 4, "space after each colon"),
        ("  - source: s3", "    source: s3", 5, "given twice"),
        ("source: hf://org/chat", "layers: 1", 3, "required key `source`"),
        ("hf://org/chat", "'hf://org/chat", 3, "not valid YAML"),
        ("models:", "=======\nmodels:", 2, "not valid YAML"),
        ("models:", "---\nmodels:", 3, "second document"),
        ("models:", "models: \x07", 2, "control character"),
    ],
)
def test_a_mistake_is_named_with_its_line(read, old, new, line, cause):
    with pytest.raises(FormatError, match=rf"plan.yaml, line {line}: .*{re.escape(cause)}"):
        read(CLEAN.replace(old, new))


def test_short_forms(read):
    plan = Plan.of(["hf://a/b", "s3://c/*"])
    assert read("- hf://a/b\n- s3://c/*") == read("models: [hf://a/b, s3://c/*]") == plan
    assert read(json.dumps({"models": ["hf://a/b", {"source": "s3://c/*"}]}, indent="\t")) == plan
    assert read("- {source: a/b, stage: [1, 4]}").models[0].selection == Selection.of(stage="1/4")


def test_a_budget_as_a_part_of_the_total(read):
    assert read(CLEAN.replace("80GB", "12,5%")).budget(800) == 100


def test_relative_paths_count_from_the_plan(read, tmp_path):
    (tmp_path / "here").mkdir()
    sources = [wish.source for wish in read("[here, ./m/*, org/name]").models]
    assert sources == [f"{tmp_path}/here", f"{tmp_path}/./m/*", "org/name"]


def test_shares_past_the_whole_warn(read):
    with pytest.warns(PreheatWarning, match="add up to 120%"):
        read(CLEAN.replace("0.3", "0.6"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("# later\n", "only comments"),
        ("just words", "A plan has max_size and models"),
        ("<!DOCTYPE html><html>", "web page"),
        (b"PK\x03\x04rest", "workbook or an archive"),
        ("- " * 5000, "nests too deeply"),
        ("- &a {<<: *a}", "nests too deeply"),
        (CLEAN.encode("cp1252"), "line 8: this value is not UTF-8"),
        (f"[&a [{'x,' * 500}], {'*a,' * 500}]", "over 200,000 values"),
        ("#" * (MAX_PLAN_SIZE + 1), "too large"),
    ],
    ids=range(10),
)
def test_what_is_no_plan(read, content, cause):
    with pytest.raises(FormatError, match=cause):
        read(content)


def test_no_message_holds_a_signature(read):
    with pytest.raises(FormatError) as caught:
        read("models:\n  - https://host/m.safetensors?sig=SECRET: {share: 1}\n")
    assert "SECRET" not in str(caught.value)


def test_a_source_as_long_as_a_plan_may_be_is_read(read):
    assert len(read("- " + "a" * 900_000).models[0].source) == 900_000


def test_a_missing_plan(tmp_path):
    with pytest.raises(NotFoundError, match=r"none\.yaml does not exist"):
        read_plan(tmp_path / "none.yaml")


@pytest.mark.parametrize("source", ["zoo/*", "*.gguf", "zoo/{layer_id}.safetensors", "zoo:Q4_0"])
def test_patterns_and_variants_count_from_the_plan_too(read, tmp_path, source):
    (tmp_path / "zoo").mkdir()
    plan = read(f"models: ['{source}', 'org/*', 'zoo/repo', 's3://zoo/*']")
    sources = [f"{tmp_path}/{source}", "org/*", "zoo/repo", "s3://zoo/*"]
    assert [wish.source for wish in plan.models] == sources
