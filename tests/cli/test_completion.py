import os
import pty
import select
import subprocess
import sys

import pytest

from preheat._cli import COMMANDS
from tests.support import tools
from tests.support.scene import add, stack

ODD = "hf://org/odd/$(touch ran) it's"
STARTS = {
    "bash": (["--norc", "-i"], "source script"),
    "zsh": (["-fi"], "autoload compinit; compinit -uD; source script"),
    "fish": (["--no-config", "-i"], "source script"),
}
# It writes down the words of a command that is entered.
PROGRAM = """#!/bin/sh
[ "$1" = completion ] && exec "{python}" -m preheat "$@"
printf '%s\\n' "$@" > words
echo EN'TERED'
"""


@pytest.fixture
def cached(hub, cache):
    add(hub, stack(1, 8), "org/llama")
    hub.add("org/odd", {"$(touch ran) it's/pytorch_model.bin": b"."})
    cache.pull("hf://org/llama")
    cache.pull(ODD)


@pytest.mark.parametrize(
    ("line", "offers"),
    [
        ("preheat ", list(COMMANDS)),
        ("preheat --v", ["--version"]),
        ("preheat pull --re", ["--revision"]),
        ("preheat llama s", ["seed"]),
        ("preheat llama prune --u", ["--unclaimed"]),
        ("preheat rm ", ["hf://org/llama", ODD]),
        ("preheat pull --layers 3 a/b org/l", ["org/llama"]),
        ("preheat export --force 'hf://org/o", [ODD]),
        ("preheat completion z", ["zsh"]),
        ("preheat export hf://org/llama ", []),
        ("preheat pull --layers ", []),
        ("preheat pull ./", []),
        ("preheat run -- python -", []),
        ("preheat nothing ", []),
    ],
)
def test_what_is_offered(cached, run, line, offers):
    answer = run("completion", "fish", "--", line, code=0 if offers else 1).out
    assert [row.partition("\t")[0] for row in answer.splitlines()] == offers


@pytest.mark.parametrize("shell", STARTS)
def test_the_tab_key_in_a_real_shell(cached, run, tmp_path, shell):
    (tmp_path / "script").write_text(run("completion", shell).out)
    (tmp_path / "preheat").write_text(PROGRAM.format(python=sys.executable))
    (tmp_path / "preheat").chmod(0o755)
    (tmp_path / "unique.yaml").touch()
    flags, start = STARTS[shell]
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "TERM": "dumb"}
    ours, theirs = pty.openpty()
    terminal = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    command = [tools.require(shell), *flags]
    with subprocess.Popen(
        command, env=env, cwd=tmp_path, preexec_fn=lambda: os.login_tty(0), **terminal
    ) as process:

        def enter(keys):
            os.write(ours, f"{keys}\n".encode())
            screen = b""
            while b"ENTERED" not in screen:
                assert select.select([ours], [], [], 60)[0], screen
                screen += os.read(ours, 4096)
            return (tmp_path / "words").read_text().splitlines()

        try:
            enter(f"{start}; preheat ready")
            words = enter("preheat prel\thf://org/o\t./uniq\t")
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
    assert words == ["preload", ODD, "./unique.yaml"]
    assert not (tmp_path / "ran").exists()
