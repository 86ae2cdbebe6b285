"""A fork at any moment of Preheat's background work, each in an interpreter that has done none."""

import subprocess
import sys
import textwrap

import pytest

PRELUDE = """
import faulthandler, os, sys, threading, time, warnings
import preheat

warnings.filterwarnings("ignore", ".*fork")
A, B = "hf://org/a", "hf://org/b"

def fork(action=lambda: preheat.load(B, framework="numpy")):
    if not (pid := os.fork()):
        faulthandler.dump_traceback_later(40, exit=True)
        assert action()
        os._exit(0)
    return pid

def join(*children):
    assert [os.waitpid(pid, 0)[1] for pid in children] == [0] * len(children)

reached = threading.Event()

def linger():
    if threading.current_thread() is not threading.main_thread() and not reached.is_set():
        reached.set()
        time.sleep(0.5)
"""
STARTS = {
    "preload": "job = preheat.preload(A)",
    "pool": "job = preheat.Pool('1GB', framework='numpy').preload(A)",
    "plan": "job = preheat.Pool('1GB', framework='numpy').preload(sys.argv[1])",
}


@pytest.fixture
def run(zoo):
    def run(*parts):
        code = "\n".join(map(textwrap.dedent, (PRELUDE, *parts)))
        command = [sys.executable, "-c", code, str(zoo.plan("hf://org/a"))]
        done = subprocess.run(command, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")

    return run


@pytest.mark.parametrize("start", STARTS)
def test_a_child_loads_whenever_it_was_forked(run, start):
    forks = """
    children = []
    for pause in (0.002, 0.005, 0.01, 0.03):
        time.sleep(pause)
        children.append(fork())
    join(*children)
    job.wait()
    """
    run(STARTS[start], forks)


def test_a_fork_in_the_middle_of_an_import(run):
    run("""
    def slowly(event, arguments):
        if event == "import" and arguments[0].startswith("urllib3."):
            linger()

    sys.addaudithook(slowly)
    job = preheat.preload(A)
    assert reached.wait(60)
    join(fork())
    job.wait()
    """)


def test_a_fork_while_the_cache_folder_is_being_made(run):
    run("""
    sys.addaudithook(lambda event, _: event == "os.mkdir" and linger())
    job = preheat.preload(A)
    assert reached.wait(60)
    join(fork())
    job.wait()
    """)


def test_a_child_goes_on_with_a_model_that_its_parent_is_streaming(run):
    run("""
    model = preheat.open(A, "numpy")
    stream = model.stream()
    next(stream)
    join(fork(lambda: model.load().keys() == set(model.keys())))
    assert len(list(stream)) == len(model.keys()) - 1
    """)


def test_a_child_asks_after_a_job_whose_thread_was_counting(run):
    run("""
    job = preheat.preload(A)
    job.wait()
    for lock in (job._call._lock, job._future._condition):
        holder = threading.Thread(target=lock.acquire)
        holder.start()
        holder.join()
    join(fork(lambda: job.done() and job._call.count(0) is None))
    """)
