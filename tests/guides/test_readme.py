import re
from pathlib import Path

from tests.integrations.common import SMOL
from tests.support import models

SET_UP = "python3 -m venv .venv && . .venv/bin/activate && pip install . && "


def test_the_readme(reader, hub, smol):
    reader.own_words[SET_UP] = ""  # scripts/check-install runs the whole line
    first, second, third = map(reader.machine, ("first", "second", "third"))
    folder = first.run(reader.next(SET_UP)).splitlines()[-1]
    assert models.read(Path(folder)) == smol

    download = f"import huggingface_hub; huggingface_hub.hf_hub_download({SMOL!r}, 'config.json')"
    (second.home / "train.py").write_text(download)
    second.run(reader.next("preheat run"))
    assert list(second.home.glob(".cache/preheat/files/*.data"))

    reader.own_words["YOUR-TOKEN"] = "the-token-of-one-group"
    folder = re.search("^/.*", second.run(reader.next("--peers lan")), re.MULTILINE)[0]
    assert models.read(Path(folder)) == smol
    second.wait_for_port(7070)

    report = "print(len(tensors), type(next(iter(tensors.values()))).__name__)"
    (third.home / "load.py").write_text(reader.next("preheat.load").text + report)
    hub.reset()
    assert third.run("python load.py") == "90 ndarray\n"
    assert hub.sent(".safetensors") < len(smol["model.safetensors"])

    reader.pass_over("scripts/test", because="that is what is running")
