"""The manual's examples run, its commands exist, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys

import pytest
import typer.main

from preheat._cli import COMMANDS, build
from tests.support import docs

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in docs.ROOT.glob("docs/*.md"))]
RUN_ELSEWHERE = ("# Not run by the tests:", "# Run by tests/")


def runnable(page):
    return [code for code in docs.examples(page) if not code.startswith(RUN_ELSEWHERE)]


@pytest.fixture(scope="module")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("docs")


@pytest.mark.real_hub
@pytest.mark.parametrize("page", [page for page in PAGES if runnable(page)])
def test_a_pages_python_runs(page, shared_cache, tmp_path, monkeypatch):
    monkeypatch.setenv("PREHEAT_CACHE", str(shared_cache))
    script = "\n".join(f"exec({code!r}, {{'__name__': '__main__'}})" for code in runnable(page))
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.real_hub
def test_the_readmes_commands_run(cli, shared_cache):
    lines = docs.examples("README.md", "sh")[1].splitlines()
    outputs = [
        cli(*shlex.split(line, comments=True)[1:], env={"PREHEAT_CACHE": shared_cache}, check=True)
        for line in lines
    ]
    assert "269 MB" in outputs[0].stdout
    assert "bart-large-mnli" in outputs[-1].stdout


@pytest.mark.parametrize("page", PAGES)
def test_every_command_and_flag_shown_exists(page):
    root = typer.main.get_command(build(list(COMMANDS)))
    text = (docs.ROOT / page).read_text().replace("\\\n", " ")
    for words in re.findall(r"(?:^ *|`|&& |\$\()preheat ([a-z][^`|#\n)]*)", text, re.MULTILINE):
        command, words = root, words.partition(" -- ")[0].split()
        while hasattr(command, "commands") and words:
            command = command.commands[words.pop(0)]
        flags = {flag.strip("[],.").partition("=")[0] for flag in words if flag.startswith("--")}
        assert flags <= {flag for param in command.params for flag in param.opts} | {"--help"}


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    path = docs.ROOT / page
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", path.read_text()):
        there = path.parent / target if target else path
        assert there.exists(), target
        if anchor:
            heads = re.findall(r"^#+ (.*)", there.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in heads}
