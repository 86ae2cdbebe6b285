"""What all commands have in common: help, tables, and the nearest names."""

import os
import re
import sys

import pytest
import typer

import preheat
from preheat._cache.nearest import nearest
from preheat._cli import COMMANDS, build
from preheat._cli.output import say_table
from tests.llama.models import write_model
from tests.support import models
from tests.support.preheat_server import PreheatServer
from tests.support.scene import SOURCE, add, stack

LONG = "an-organisation/A-Model-With-A-Long-Name-70B-Instruct-FP8"
LONGER = f"{LONG}-and-more-than-fits-on-a-line"
CACHED = {
    "hf://HuggingFaceTB/SmolLM2-135M-Instruct",
    "hf://HuggingFaceTB/SmolVLM-256M",
    "hf://meta-llama/Llama-3.1-8B",
    "s3://our-models-of-this-year/bert",
}


def every_command(words=(), command=None):
    command = command or typer.main.get_command(build(list(COMMANDS)))
    yield words
    for name, inner in getattr(command, "commands", {}).items():
        yield from every_command((*words, name), inner)


def is_one_name(line):
    """A source or a path, which is not to be broken, with at most a setting's name before it."""
    return re.fullmatch(r" *([A-Z_]+ +)?\S+", line)


def test_help_lists_every_command_and_cuts_nothing_off(run):
    listed = run("--help").out.partition("Get models:\n")[2].splitlines()
    assert [line.split()[0] for line in listed if line.startswith(" ")] == list(COMMANDS)
    for words in every_command():
        for line in run(*words, "--help").out.partition("\n\n")[2].splitlines():
            assert len(line) <= 80
            assert not (line.endswith("...") and line[-4].islower()), words


def test_only_a_terminal_wraps_a_row(hub, run, monkeypatch):
    add(hub, stack(1, 8), LONGER)
    run("pull", LONGER)
    run("pin", LONGER)
    [_, row] = run("ls").out.splitlines()
    assert (row.split()[0], row.split()[-1]) == (f"hf://{LONGER}", "pinned")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setattr(os, "get_terminal_size", lambda fd: os.terminal_size((100, 24)))
    assert run("ls").out.splitlines()[1] == f"hf://{LONGER}"


def test_a_table_gives_way_only_where_it_must(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    rows = [
        ("short", "0,2", 1),
        ("x" * 90, ",".join(map(str, range(0, 80, 2))), 22),
        ("名前", "", 3),
    ]
    say_table(("MODEL", "LAYERS", "SIZE"), rows, right="SIZE")
    assert capsys.readouterr().out.splitlines() == [
        f"MODEL  LAYERS{'SIZE':>67}",
        f"short  0,2{'1':>70}",
        "x" * 90,
        "       0,2,4,6,8,10,12,14,16,18,20,22,24,26,28,30,32,34,36,38,40,42,44,46,    22",
        "       48,50,52,54,56,58,60,62,64,66,68,70,72,74,76,78",
        f"名前{'3':>76}",
    ]


def test_every_table_fits_80_columns_with_its_sources_whole(
    hub, run, tmp_path, monkeypatch, nowhere
):
    monkeypatch.setenv("COLUMNS", "80")
    source, longer, gguf = (f"hf://{name}" for name in (LONG, LONGER, f"{LONG}-GGUF"))
    add(hub, stack(120, 8), LONG)
    hub.add(LONGER, {f"{LONGER}/pytorch_model.bin": b"."})
    hub.add(f"{LONG}-GGUF", write_model(tmp_path / "gguf", layers=1, width=32, hidden=32).parent)
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "worker"))
    layers = "--layers", ",".join(map(str, range(0, 120, 2)))
    trace, pushed = tmp_path / "trace.csv", tmp_path / LONG
    trace.write_text("time,model,size\n" + "".join(f"{i},{i % 7},123GB\n" for i in range(50)))
    local = models.write(models.llama(layers=1), tmp_path / "local")
    for tag in ("step-" + digit * 30 for digit in "123"):
        revision = run("push", local, pushed, "--tag", tag).out.strip()
    run("pull", longer, "--all")
    run("pin", longer)
    run("llama", "seed", gguf)
    with PreheatServer(tmp_path / "server") as server:
        monkeypatch.setenv("PREHEAT_SERVERS", server.url)
        for whole, *words in (
            [source, "preload", source, longer, "--dry-run"],
            [source, "preload", source, *layers],
            [source, "inspect", source],
            [f"{LONGER}/pytorch_model.bin", "inspect", longer],
            [source, "profile", source, "--layers", "0:3"],
            [source, "doctor", source],
            [longer, "ls"],
            [revision, "ls", pushed, "--remote"],
            [source, "peers"],
            ["123 GB", "simulate", trace],
            ["optimal", "simulate", trace, "--max-size", "300GB"],
            [gguf, "llama", "ls"],
            ["main host", "llama", "run", gguf, "--dry-run", "--rpc", nowhere[len("http://") :]],
        ):
            text = run(*words).out
            assert whole in text
            lines = [it for it in text.splitlines() if not it.startswith("preheat llama seed")]
            assert [it for it in lines if len(it) > 80 and not is_one_name(it)] == [], words


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("hf://HuggingFaceTB/SmolLM2-135M-Instrcut", ["SmolLM2-135M-Instruct"]),
        ("hf://HugingFaceTB/SmolLM2-135M-Instruct", ["SmolLM2-135M-Instruct"]),
        ("hf://smol", ["SmolVLM-256M", "SmolLM2-135M-Instruct"]),
        ("hf://meta/llama-3.1-8b", ["Llama-3.1-8B"]),
        ("gs://our-models-of-this-year/bert", ["bert"]),
        ("s3://our-models-of-this-year/bart", ["bert"]),
        ("s3://our-models-of-this-year/gpt2", []),
        ("hf://meta-llama/Llama-3.1-8B", []),
        ("hf://a", []),
    ],
)
def test_the_nearest_names(typed, meant):
    assert [name.rpartition("/")[2] for name in nearest(typed, CACHED)] == meant


def test_a_misspelt_model_gets_the_nearest_names(hub, cache, run, monkeypatch):
    add(hub, stack(1, 8))
    cache.pull(SOURCE)
    hint = f"Did you mean {SOURCE}?"
    for command in ("rm", "pin", "unpin", "verify", "ls", "pull", "inspect"):
        assert run(command, "org/modle", code=1).err.endswith(f"\n{hint}\n")
    assert "Did you mean" not in run("rm", "org/other", code=1).err
    monkeypatch.setenv("PREHEAT_OFFLINE", "1")
    with pytest.raises(preheat.OriginError) as raised:
        preheat.load("org/modle")
    # A server sends the message, and its client may not know of the other models.
    assert (raised.value.__notes__, SOURCE in str(raised.value)) == ([hint], False)


@pytest.mark.parametrize("words", [["prune"], ["llama", "prune"], ["llama", "seed", SOURCE]])
def test_a_size_that_has_lost_its_unit_removes_nothing(run, words):
    assert "needs a unit" in run(*words, "--max-size", "200", code=2).err
