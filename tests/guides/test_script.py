import preheat
from tests.integrations.common import SMOL, tokenizer_files
from tests.run.helpers import disk_use
from tests.support import models


def test_the_guide(reader, hub):
    hub.add(SMOL, files := models.llama(width=256, shards=2) | tokenizer_files())
    size = sum(map(len, files.values()))
    reader.install(reader.next("pip install"))
    laptop = reader.machine("laptop")
    laptop.save(reader.next("# ask.py"))
    answer = laptop.run(reader.next("preheat run")).splitlines()[-1]
    assert len(answer.split()) == 5 + 2  # the tiny model's words
    assert hub.sent(".safetensors") <= 1.02 * size

    laptop.run(reader.next("preheat ls"))
    theirs, ours = laptop.home / ".cache/huggingface/hub", laptop.home / ".cache/preheat"
    assert disk_use(theirs, ours) <= 1.05 * size
    [snapshot] = theirs.glob("*/snapshots/*")
    models.assert_same(models.reference(snapshot), models.reference(files))

    preheat.Cache(ours).remove(f"hf://{SMOL}")
    hub.down()
    assert laptop.run(reader.next("HF_HUB_OFFLINE")).splitlines()[-1] == answer
