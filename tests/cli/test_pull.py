import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

import preheat
from tests.support import models
from tests.support.scene import MB, REPO, SOURCE, WEIGHTS, add, stack


def test_pull_prints_the_path_alone(hub, cli):
    files = models.llama(shards=2)
    hub.add(REPO, files)
    [path] = cli("pull", REPO, check=True).stdout.splitlines()
    assert models.read(Path(path)) == files
    assert not any(file.stat().st_mode & 0o222 for file in Path(path).iterdir())
    result = json.loads(cli("pull", f"{hub.url}/{REPO}/tree/main", "--json", check=True).stdout)
    assert (result["path"], result["fetched"]) == (path, 0)


def test_several_sources_get_a_line_each_in_order_past_a_failure(hub, run):
    files = {name: models.llama(layers=1, seed=seed) for seed, name in enumerate("ba")}
    for name, its in files.items():
        hub.add(f"org/{name}", its)
    done = run("pull", "org/b", "org/gone", "org/a", code=1)
    first, failed, last = done.out.splitlines()
    assert [models.read(Path(first)), failed, models.read(Path(last))] == [
        files["b"],
        "",
        files["a"],
    ]
    assert done.err.startswith("error: hf://org/gone: ")
    lines = run("pull", "org/gone", "org/a", "--layers", "0", "--json", code=1).out.splitlines()
    gone, found = map(json.loads, lines)
    assert (set(gone), found["layers"]) == ({"source", "error"}, [0])
    hub.reset()
    for more in (
        ["ftp://c"],
        ["--follow"],
        ["--exo", "--as", "a/b"],
        ["s3://b/c", "--hf-cache"],
        ["--interval", "5s"],
    ):
        assert run("pull", "org/a", "org/b", *more, code=2).out == ""
    assert not hub.requests


def test_a_later_source_does_not_evict_one_whose_folder_was_printed(hub, run, monkeypatch):
    add(hub, stack(2), "org/a")
    add(hub, stack(2, seed=1), "org/b")
    monkeypatch.setenv("PREHEAT_MAX_SIZE", "3MB")
    first, second = run("pull", "org/a", "org/b", code=1).out.splitlines()
    assert (models.read(Path(first)), second) == (models.checkpoint(stack(2)), "")


def test_revision_is_what_follows_an_at(hub, run, tmp_path):
    old, new = (models.llama(layers=1, seed=seed) for seed in (1, 2))
    commit = hub.add(REPO, old, "team/next")
    hub.add(REPO, new)
    pushed = tmp_path / "pushed"
    pin = run("push", models.write(old, tmp_path / "old"), pushed, "--tag", "v1").out.strip()
    run("push", models.write(new, tmp_path / "new"), pushed)
    for source, revision in (
        (SOURCE, "team/next"),
        (f"{SOURCE}@{commit}", commit.upper()),
        (pushed, "v1"),
        (pushed, pin.rpartition("@")[2]),
    ):
        folder = Path(run("pull", source, "--revision", revision).out.strip())
        assert old.items() <= models.read(folder).items()
    for source, revision in (
        (f"{SOURCE}@main", "other"),
        (f"{pushed}@v1", "v2"),
        (SOURCE, ""),
        (SOURCE, "../x"),
        (pushed, "../x"),
        (f"{hub.cdn_url}/model.gguf", "v1"),
    ):
        run("pull", source, "--revision", revision, code=2)


def test_a_selection_prints_a_summary_and_makes_no_folder(hub, cache, cli):
    pinned = add(hub, stack(8))
    done = cli("pull", SOURCE, "--stage", "1/4", check=True)
    assert done.stdout == f"{pinned}: 2 tensors, layers 2:4, 2.10 MB (2.10 MB fetched)\n"
    assert not list(cache.path.rglob(f"*{WEIGHTS}"))


def test_progress_is_plain_lines_in_a_pipe(hub, cli):
    add(hub, stack())
    hub.link_rate = 2.5 * MB
    lines = cli("pull", SOURCE, check=True).stderr.splitlines()
    assert lines[0].endswith("left")
    assert lines[-1].startswith(f"{SOURCE}: 4.19 MB of 4.19 MB in")


def test_progress_is_a_bar_on_a_terminal(hub, cli):
    add(hub, stack())
    hub.link_rate = 2.5 * MB
    ours, theirs = pty.openpty()
    process = cli.start("pull", SOURCE, stderr=theirs, env={"TERM": "xterm", "COLUMNS": 100})
    os.close(theirs)
    screen = b""
    with open(ours, "rb", buffering=0) as terminal, pytest.raises((OSError, EOFError)):  # noqa: PT012
        while data := terminal.read(4096):
            screen += data
        raise EOFError
    assert process.wait() == 0
    assert all(text.encode() in screen for text in ("\u2501", "B/s", " left", "\x1b[?25h"))


def test_inspect_reads_headers_alone(hub, cli):
    hub.add(REPO, models.llama(layers=8, width=256, shards=2))
    preheat.load(SOURCE, layers=0, framework="numpy")
    hub.reset()
    found = json.loads(cli("inspect", SOURCE, "--json", "--stages", 2, check=True).stdout)
    assert hub.sent(WEIGHTS) < 10_000
    size = sum(tensor.nbytes for tensor in models.llama_tensors(8, 256).values())
    assert (found["tensors"], found["size"], found["dtypes"]) == (75, size, {"F32": size})
    assert (found["stack"], found["level"]) == ("model.layers", "first use")
    assert [row["cached"] == row["size"] for row in found["layers"]] == [True] + [False] * 8
    assert [row["layers"] for row in found["stages"]] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    text = cli("inspect", SOURCE, "--layers", "2:4", check=True).stdout
    assert "Selected: 18 tensors" in text
    assert "\n1:8 " in text


def test_inspect_shows_plain_files(hub, cli):
    hub.add(REPO, {"config.json": b"{}", "pytorch_model.bin": bytes(1000)})
    assert "pytorch_model.bin  1.00 kB" in cli("inspect", SOURCE, check=True).stdout


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["pull", "org/nothing"], 1, "error: org/nothing was not found"),
        (["pull", SOURCE, "--layers", "1-2"], 2, "write 1:3"),
        (["pull", SOURCE, "--stage", "4/4"], 2, "the last is 3/4"),
        (["pull", "ftp://host/file"], 2, "hf://org/name"),
        (["pull"], 2, "SOURCE"),
        (["fetch"], 2, "No such command"),
    ],
)
def test_a_failure_is_one_message(hub, cli, arguments, code, message):
    done = cli(*arguments)
    assert (done.returncode, done.stdout) == (code, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_a_name_cannot_steer_the_terminal(hub, cli):
    add(hub, {"\x1b[2J[red].0.w": stack(1, 8)["model.layers.0.weight"]})
    assert "in \\x1b[2J[red]\n" in cli("inspect", SOURCE, check=True).stdout


def test_importing_loads_no_framework_server_or_network_library():
    code = "import sys, preheat; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    heavy = "torch numpy mlx tinygrad aiohttp asyncio obstore urllib3 rich typer ruamel"
    assert not set(heavy.split()) & set(loaded)


@pytest.mark.parametrize("name", ["wide\u3000space", "no\u00a0break", "latin\udce9"])
def test_a_script_can_open_the_path_that_is_printed(hub, cli, tmp_path, name):
    if sys.platform == "darwin" and name.startswith("latin"):
        pytest.skip("macOS has only UTF-8 names")
    hub.add(REPO, files := models.llama())
    options = {"env": {"PREHEAT_CACHE": tmp_path / name}, "text": False, "check": True}
    for arguments in (["pull", SOURCE], ["export", SOURCE, tmp_path / f"out-{name}"]):
        assert models.read(Path(os.fsdecode(cli(*arguments, **options).stdout[:-1]))) == files


def test_a_closed_stream_is_no_failure_and_errors_stay_off_stdout(cli):
    assert cli("ls", preexec_fn=lambda: os.close(1)).returncode == 0
    failed = cli("ls", SOURCE, preexec_fn=lambda: os.close(2))
    assert (failed.returncode, failed.stdout) == (1, "")


def test_a_stack_alone_is_refused_before_anything_is_fetched(hub, cache, cli, tmp_path):
    add(hub, stack())
    for words in (["pull", SOURCE], ["export", SOURCE, tmp_path / "out"]):
        done = cli(*words, "--stack", "model.layers")
        assert (done.returncode, "A stack alone" in done.stderr) == (2, True)
    for call, *more in ([preheat.load], [preheat.preload], [cache.export, tmp_path / "out"]):
        with pytest.raises(preheat.UsageError, match="A stack alone"):
            call(SOURCE, *more, stack="model.layers")
    assert not hub.requests
    with preheat.open(SOURCE) as model, pytest.raises(preheat.UsageError, match="A stack alone"):
        model.load(stack="model.layers")
    advised = cli("pull", SOURCE, "--stack", "model.layers", "--layers", "0:", check=True)
    assert "layers 0:4" in advised.stdout
