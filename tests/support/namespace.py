"""Running a program that cannot be told to stay on this machine, where there is only loopback.

By hand:  python -m tests.support.namespace python -m pytest tests/browser -k quota
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import tools

# With process ids of its own, all that the command started ends when it does.
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
# The mounts are the namespace's own. They keep names from being looked up through a local daemon.
# The shell stays, as process 1, to reap orphans.
SCRIPT = """
mount --bind "$1" /etc/nsswitch.conf && mount --bind /dev/null /etc/resolv.conf &&
"$0" link set lo up && shift && "$@"
exit $?
"""


def is_inside():
    """Whether loopback is the only interface that is up."""
    if sys.platform != "linux" or not (ip := tools.find("ip")):
        return False
    links = json.loads(subprocess.check_output([ip, "-json", "link", "show", "up"]))
    return [link["ifname"] for link in links if link] == ["lo"]


def run(command, **options):
    """`subprocess.run` in a new namespace. Without one the test skips, or fails under CI."""
    tools.require("unshare", "network namespaces need Linux's unshare")
    ip = tools.require("ip", "iproute2 is not installed")
    with tempfile.TemporaryDirectory() as folder:
        (switch := Path(folder, "nsswitch.conf")).write_text("hosts: files\n")
        enter = [*UNSHARE, "sh", "-c", SCRIPT, ip, switch]
        probe = subprocess.run([*enter, "true"], capture_output=True, text=True)
        if probe.returncode:
            tools.missing(f"a network namespace cannot be made here: {probe.stderr.strip()}")
        return subprocess.run([*enter, *command], **options)


if __name__ == "__main__":
    sys.exit(run(sys.argv[1:]).returncode)
