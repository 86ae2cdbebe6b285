import random
import sys
from pathlib import Path

from tests.support import namespace
from tests.support.xet import XORB

DOWNLOAD = """
import os, sys
from pathlib import Path
from tests.support.xet import XetHub

folder = Path(sys.argv[1])
with XetHub(folder / "hub") as hub:
    hub.add("org/name", folder / "files")
    os.environ.update(hub.env)
    # So that it asks for the file in parts, which begin in the middle of chunks.
    for limit in ("MIN", "MAX"):
        os.environ[f"HF_XET_RECONSTRUCTION_{limit}_RECONSTRUCTION_FETCH_SIZE"] = "5000001"
    from huggingface_hub import hf_hub_download, snapshot_download

    snapshot_download("org/name", local_dir=folder / "listed")
    hf_hub_download("org/name", "model.safetensors", local_dir=folder / "alone")
    print(hub.sent(".safetensors"), hub.sent(".xorb"))
"""


def test_the_real_hf_xet_gets_a_file_from_xorbs_alone(tmp_path):
    data = random.Random(0).randbytes(XORB + 1_000_003)
    (tmp_path / "files").mkdir()
    (tmp_path / "files" / "model.safetensors").write_bytes(data)
    command = [sys.executable, "-c", DOWNLOAD, tmp_path]
    done = namespace.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    plain, by_xet = map(int, done.stdout.split())
    assert plain == 0
    assert by_xet > 2 * len(data)
    for way in ("listed", "alone"):
        assert (tmp_path / way / "model.safetensors").read_bytes() == data
