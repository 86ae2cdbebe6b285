"""An unchanged program under `preheat run`, in a swarm."""

from pathlib import Path

from tests.run.helpers import WEIGHTS_FILE, python
from tests.server.helpers import add, llama, size_of
from tests.support import models

# A search ends with its first answers, but on a loaded machine those can take longer than it waits.
PATIENT_PREHEAT = """
import runpy, preheat._cache.servers.roster as roster
roster._BRIEF = 30
runpy.run_module("preheat", run_name="__main__")
"""


def test_programs_with_and_without_a_member_beside_them_share_one_download(lan, pair, tmp_path):
    repo, before = add(lan.hub, files := llama(width=256)), lan.hub.sent(".safetensors")
    program = python(f"print(hf.snapshot_download({repo!r}))")
    for host, cache in ((pair[0].host, pair[0].cache), (lan.host(), tmp_path / "cache")):
        options = {"cache": cache, "HF_HOME": tmp_path / host.name}
        done = lan.python(host, "-c", PATIENT_PREHEAT, "run", *program, **options)
        assert models.read(folder := Path(done.stdout.strip())) == files
        assert any(map((folder / WEIGHTS_FILE).samefile, cache.glob("files/*.data")))
        assert "warning" not in done.stderr
    assert lan.hub.sent(".safetensors") - before <= 1.05 * size_of(files)
