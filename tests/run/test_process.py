"""The program under `preheat run` is as it would be alone."""

import os
import pty
import shutil
import signal
import subprocess
import sys
from urllib.parse import urlsplit

import psutil
import pytest

from tests.run.helpers import SAY_WHERE, WAITING, RunningEndpoint
from tests.support import faults
from tests.support.scene import MB, REPO, SOURCE, WEIGHTS, add, size_of, stack, until


def endpoint_process(url):
    port = urlsplit(url).port
    [pid] = {c.pid for c in psutil.net_connections() if c.status == "LISTEN" and c.laddr[1] == port}
    return psutil.Process(pid)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_arguments_streams_and_status_pass_through(cli):
    script = 'cat; printf "[%s]" "$@"; echo no >&2; exit 7'
    done = cli("run", "sh", "-c", script, "-", "--help", "-q", "--", "a b", input="in")
    assert (done.returncode, done.stdout, done.stderr) == (7, "in[--help][-q][--][a b]", "no\n")


def test_it_has_the_signals_and_children_that_it_would_have_alone(cli):
    script = "import os\nprint(open('/proc/self/task/%d/children' % os.getpid()).read())"
    assert cli("run", "--", sys.executable, "-c", script).stdout == "\n"
    status = ["grep", "-E", "^Sig(Ign|Blk)", "/proc/self/status"]
    assert cli("run", "--", *status).stdout == subprocess.check_output(status, text=True)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_it_and_what_it_had_fetched_stays(cli, hub, cache, number):
    add(hub, tensors := stack(3, 8 * MB))
    hub.fail(faults.stall(), at=23 * MB)
    endpoint = RunningEndpoint(cli.start("run", "--", *WAITING, stdin=subprocess.PIPE))
    with endpoint.start_download():
        until(lambda: [model for model in cache.list() if 0 in model.layers])
        helper = endpoint_process(endpoint.url)
        endpoint.process.send_signal(number)
        assert endpoint.process.wait(60) == -number
        until(lambda: has_ended(helper))
    assert not os.path.exists(os.path.dirname(endpoint.bundle))
    hub.reset()
    cache.pull(SOURCE)
    assert 0 < hub.sent(WEIGHTS) <= size_of(tensors) - 8 * MB


# The first has no environment to be seen, as after `setproctitle`. The second is as one that tmux
# starts for the program: it has its environment, and nothing else of it.
@pytest.mark.parametrize("through", ["env -i", "prlimit --locks=unlimited"])
def test_a_process_that_outlives_the_program_keeps_the_endpoint_until_it_ends(cli, hub, through):
    add(hub, stack())
    left = 'setsid sh -c "read _" <&3 >/dev/null 2>&1 &'
    script = f"""exec 3<&0; {SAY_WHERE}; exec {through} sh -c '{left}'"""
    endpoint = RunningEndpoint(cli.start("run", "sh", "-c", script, stdin=subprocess.PIPE))
    assert (endpoint.process.wait(60), endpoint.process.stderr.read()) == (0, "")
    with endpoint.http:
        assert endpoint.file().status == 200
    helper = endpoint_process(endpoint.url)
    endpoint.process.stdin.close()
    until(lambda: has_ended(helper))


def test_on_a_terminal_ctrl_c_is_the_programs_and_leaves_it_the_hub(hub):
    add(hub, stack())
    script = f"""
import os, signal, urllib.request
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
print("foreground", os.tcgetpgrp(0) == os.getpgrp(), flush=True)
signal.sigwait([signal.SIGINT])
url = os.environ["HF_ENDPOINT"] + "/{REPO}/resolve/main/model{WEIGHTS}"
print("got", len(urllib.request.urlopen(url).read()) > 0, signal.sigpending())
"""
    main, other = pty.openpty()
    command = ["setsid", "--ctty", sys.executable, "-m", "preheat", "run", sys.executable, "-c"]
    with subprocess.Popen([*command, script], stdin=other, stdout=other) as process:
        os.close(other)
        with open(main, "r+b", buffering=0) as terminal:
            assert terminal.readline() == b"foreground True\r\n"
            terminal.write(b"\x03")
            assert terminal.readline().endswith(b"got True set()\r\n")
            assert process.wait(60) == 0


def test_a_missing_program_has_the_shells_status(cli, tmp_path):
    done = cli("run", "--", "no-such-program")
    assert (done.returncode, "Cannot run 'no-such-program'" in done.stderr) == (127, True)
    assert cli("run", "--", tmp_path).returncode == 126
    assert cli("run").returncode == 2


def test_a_schedulers_job_is_not_handed_the_port(cli, tmp_path):
    (sbatch := tmp_path / "sbatch").symlink_to(shutil.which("env"))
    done = cli("run", "--", sbatch)
    assert (done.returncode, done.stdout, "in the job's script" in done.stderr) == (2, "", True)


def test_the_environment_leads_every_client_to_it_and_past_a_proxy(cli, nowhere):
    def environment(**env):
        lines = cli("run", "env", env=env).stdout.splitlines()
        return dict(line.split("=", 1) for line in lines if "=" in line)

    env = environment(HTTPS_PROXY=nowhere, NO_PROXY="example.test")
    assert env["MODEL_ENDPOINT"] == env["HF_ENDPOINT"] + "/"
    assert env["no_proxy"] == env["NO_PROXY"] == "example.test,127.0.0.1"
    env = environment(MODEL_ENDPOINT="http://other.test/")
    assert (env["MODEL_ENDPOINT"], "no_proxy" in env) == ("http://other.test/", False)


def test_a_nested_run_and_preheat_itself_go_to_the_hub_and_need_no_extra(cli, hub, tmp_path):
    add(hub, tensors := stack())
    for name in ("aiohttp", "prometheus_client"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    get = f"import os, urllib.request as u; u.urlopen(os.environ['HF_ENDPOINT'] + '/{REPO}/resolve"
    get += f"/main/model{WEIGHTS}').read()"
    script = f'"$0" -m preheat pull {SOURCE} --layers 1 && "$0" -m preheat run "$0" -c "$1"'
    cli("run", "sh", "-c", script, sys.executable, get, env={"PYTHONPATH": tmp_path}, check=True)
    assert size_of(tensors) <= hub.sent(WEIGHTS) < 1.1 * size_of(tensors)
