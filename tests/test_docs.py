"""The manual's examples run, its commands exist, and its links lead somewhere."""

import re
import subprocess
import sys

import pytest
import typer.main

from preheat._cli import COMMANDS, build
from tests.support import docs


def pages(*patterns):
    found = (path for pattern in patterns for path in docs.ROOT.glob(pattern))
    return sorted(path.relative_to(docs.ROOT).as_posix() for path in found)


def read(*patterns):
    return "".join((docs.ROOT / page).read_text() for page in pages(*patterns))


PAGES = pages("README.md", "docs/**/*.md")
REFERENCE = pages("docs/reference/*.md", "docs/internals/*.md")  # tests/guides runs the others
RUN_ELSEWHERE = ("# Not run by the tests:", "# Run by tests/")


def runnable(page):
    return [code for code in docs.examples(page) if not code.startswith(RUN_ELSEWHERE)]


@pytest.mark.real_hub
def test_the_references_python_runs(tmp_path, monkeypatch):
    """In one process, since importing the frameworks takes longer than all the examples."""
    monkeypatch.setenv("PREHEAT_CACHE", str(tmp_path / "cache"))
    script = "\n".join(
        f"exec(compile({code!r}, {page!r}, 'exec'), {{'__name__': '__main__'}})"
        for page in REFERENCE
        for code in runnable(page)
    )
    assert script
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


@pytest.fixture(scope="module")
def root():
    return typer.main.get_command(build(list(COMMANDS)))


@pytest.mark.parametrize("page", PAGES)
def test_every_command_and_flag_shown_exists(page, root):
    text = (docs.ROOT / page).read_text().replace("\\\n", " ")
    for words in re.findall(r"(?:^ *|`|&& |\$\()preheat ([a-z][^`|#\n)]*)", text, re.MULTILINE):
        command, words = root, words.partition(" -- ")[0].split()
        while hasattr(command, "commands") and words:
            command = command.commands[words.pop(0)]
        flags = {flag.strip("[],.").partition("=")[0] for flag in words if flag.startswith("--")}
        assert flags <= {flag for param in command.params for flag in param.opts} | {"--help"}


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_every_link_leads_somewhere(page):
    path = docs.ROOT / page
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", path.read_text()):
        there = path.parent / target if target else path
        assert there.exists(), target
        if anchor:
            heads = re.findall(r"^#+ (.*)", there.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in heads}


def test_the_pages_that_the_code_names_exist():
    named = set(
        re.findall(r"docs/[\w/-]+\.md", read("src/**/*.py", "src/**/*.js", "deploy/**/*.*"))
    )
    assert named
    assert named <= set(PAGES)


def test_the_modules_and_classes_that_the_internals_name_exist():
    package, text = docs.ROOT / "src/preheat", read("docs/internals/*.md")
    modules = set(re.findall(r"`(_\w[\w/.]*)`", text))
    assert {it for it in modules if not any(package.glob(f"{it}*"))} == set()
    classes = set(re.findall(r"^class (\w+)", read("src/**/*.py"), re.MULTILINE))
    assert set(re.findall(r"`((?:[A-Z][a-z]+)+)`", text)) - classes == set()


def test_every_public_name_is_in_the_reference():
    """Flags are left to `--help`, and the keys of JSON to `surface.txt` itself."""
    before = r"python \S*\.|command preheat .*?|setting |browser |route \w+ /v1/"
    pinned = rf"^(?:{before})(?<![\w-])([a-zA-Z][\w-]*)(?: is .*)?$"
    names = set(re.findall(pinned, read("tests/surface.txt"), re.MULTILINE))
    assert {"follow", "PREHEAT_CACHE", "ollama-layer", "dropConfig", "unpin"} <= names
    assert names - set(re.findall(r"[\w-]+", read(*REFERENCE))) == set()
