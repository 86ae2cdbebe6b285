"""Someone who follows a page: its fenced blocks, in order, typed into shells on a `Bridge`.

A block whose first line is a comment with a file's name is saved as that file. A `text` block is
what the block before it has to print; there, `…` stands for anything, and a size for any size.
"""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.support import docs, tools
from tests.support.scene import until

INSTALL_FROM = os.environ.get("GUIDES_INSTALL_FROM")
"""A wheel's or a repository's URL, from scripts/check-install. Without it, nothing is installed."""
USER_ENV = dict(os.environ)
OWN_PROGRAMS = Path(sys.executable).parent


@dataclass
class Step:
    text: str
    output: str | None = None


def steps_of(page):
    steps = []
    text = (docs.ROOT / page).read_text()
    blocks = re.findall(r"^```(\w*)\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
    assert 2 * len(blocks) == text.count("```") + text.count("~~~"), "a block is fenced another way"
    for language, block in blocks:
        if language == "text":
            assert steps[-1].output is None
            steps[-1].output = block
        else:
            steps.append(Step(block))
    return steps


def shows(printed, output):
    def plain(text):
        return re.sub(r"[\d.]+ [kMG]?B\b", "SIZE", " ".join(text.split()))

    patterns = (".*".join(map(re.escape, plain(line).split("…"))) for line in output.splitlines())
    lines = "\n".join(map(plain, printed.splitlines()))
    return all(re.search(pattern, lines) for pattern in patterns)


class Reader:
    def __init__(self, page, lan, folder):
        self.left, self.lan, self.folder = steps_of(page), lan, folder
        self.own_words = {}
        """What this reader types in place of the page's placeholders."""
        self.env = {k: v for k, v in os.environ.items() if k not in ("PREHEAT_CACHE", "HF_HOME")}
        self.env["COLUMNS"] = "80"  # the pages show a terminal
        self.programs = OWN_PROGRAMS

    def next(self, words):
        """The next block, which has to have these words in it."""
        step = self.left.pop(0)
        assert words in step.text, f"the test expected {words!r}, and the page has:\n{step.text}"
        for placeholder, own in self.own_words.items():
            step.text = step.text.replace(placeholder, str(own))
        return step

    def pass_over(self, words, *, because):
        print(f"Not run, because {because}:\n{self.next(words).text}")

    def install(self, step):
        """Run a block of pip's in a fresh environment, which later machines then have active."""
        if not INSTALL_FROM:
            return
        self.programs = self.folder / f"venv{len(self.left)}" / "bin"
        script = f'"{sys.executable}" -m venv "{self.programs.parent}"\n'
        if re.search("torch|transformers", step.text):
            script += "pip install torch==2.13.0\n"  # the tested one, as scripts/setup does
        clone = r'(?<= )"?\.(\[[\w,]+\])?"?(?=\s)'
        script += re.sub(clone, rf'"preheat\1 @ {INSTALL_FROM}"', step.text)
        self.run_outside(script, self.folder)
        assert (self.programs / "preheat").exists()

    def run_outside(self, script, folder):
        """Where the package registries can be reached."""
        env = USER_ENV | {"PATH": f"{self.programs}:{USER_ENV['PATH']}"}
        subprocess.run(["bash", "-ec", script], cwd=folder, env=env, check=True)

    def machine(self, name):
        """A terminal on a new machine of that name."""
        self.lan.name(name, host := self.lan.host())
        (home := self.folder / name).mkdir()
        return Terminal(self, host, home)


class Terminal:
    """One bash, which keeps its variables and jobs, and ends at the first command that fails."""

    def __init__(self, reader, host, home):
        self.reader, self.host, self.home = reader, host, home
        self._log = home.with_name(f"{home.name}.{os.urandom(4).hex()}.log")
        path = f"{reader.programs}:{OWN_PROGRAMS}:{tools.TOOLS / 'bin'}:{os.environ['PATH']}"
        with self._log.open("ab") as log:
            self._shell = host.start(
                ["bash", "-e"],
                cwd=home,
                env=reader.env | {"HOME": str(home), "PATH": path},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                bufsize=0,
            )

    def another(self):
        return Terminal(self.reader, self.host, self.home)

    def save(self, step):
        name = re.match(r"(?:#|<!--) (\w+\.\w+)\b", step.text)[1]
        (self.home / name).write_text(step.text)

    def start(self, step):
        """Type a block that does not end. Returns once it has printed what the page shows."""
        self._type(step.text)
        if step.output:
            self.wait_for(lambda: shows(self.printed, step.output))

    def run(self, step):
        """Type a block, or a command of the test's own, and return what it printed."""
        step = Step(step) if isinstance(step, str) else step
        self._type(step.text)
        self.wait_for(self._done.exists)
        assert shows(self.printed, step.output or ""), f"the page shows:\n{step.output}"
        return self.printed

    def _type(self, text):
        self._mark, self._done = self._log.stat().st_size, self._log.with_suffix(".done")
        self._done.unlink(missing_ok=True)
        print(f"{self.home.name}$ {text}")
        self._shell.stdin.write(f'{{\n{text}\n}} </dev/null\n: >"{self._done}"\n'.encode())

    @property
    def printed(self):
        """Since the last block was typed."""
        return self._log.read_bytes()[self._mark :].decode(errors="replace")

    def wait_for_port(self, port, seconds=120):
        """Until something listens there, on this machine."""
        table = Path(f"/proc/{self.host.pid}/net/tcp")
        self.wait_for(lambda: f":{port:04X} 00000000:0000 0A" in table.read_text(), seconds)

    def wait_for(self, condition, seconds=120):
        try:
            until(lambda: self._shell.poll() is not None or condition(), seconds)
        finally:
            print(self.printed)
        assert self._shell.returncode is None, "a command failed"
