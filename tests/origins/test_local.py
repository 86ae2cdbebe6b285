import contextlib
import errno
import os
from types import SimpleNamespace

import pytest

from preheat._errors import ChangedError, NotFoundError, OriginError, PreheatWarning
from preheat._manifest import File
from preheat._origins import FileReader
from tests.origins.helpers import DATA, NAME, OpenedModel, drain


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "blob").write_bytes(DATA)
    (tmp_path / "model" / NAME).symlink_to("../blob")
    return tmp_path / "model"


def test_a_listing_follows_links_but_not_loops_or_hidden_folders(folder, tmp_path):
    for path in ("model/.git/HEAD", "model/.gitattributes", "elsewhere/a.json"):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).touch()
    links = {"sub": "../elsewhere", "sub/back": "../model", "up": "..", "me": "me", "gone": "no"}
    for name, target in links.items():
        (folder / name).symlink_to(target)
    assert OpenedModel(folder).paths() == [".gitattributes", NAME, "sub/a.json"]


@pytest.mark.parametrize(
    ("code", "outcome"),
    [
        (errno.EIO, pytest.raises(OriginError, match=NAME)),
        (errno.ESTALE, pytest.raises(OriginError, match=NAME)),
        (errno.EACCES, pytest.warns(PreheatWarning, match=NAME)),
    ],
)
def test_a_listing_leaves_out_no_file_in_silence(folder, monkeypatch, code, outcome):
    def stat():
        raise OSError(code, os.strerror(code))

    entries = contextlib.nullcontext([SimpleNamespace(path=str(folder / NAME), stat=stat)])
    opened = OpenedModel(folder)
    with monkeypatch.context() as patch, outcome:
        patch.setattr(os, "scandir", lambda path: entries)
        opened.paths()


def test_a_linked_file_keeps_its_name(folder):
    opened = OpenedModel(folder / NAME)
    assert opened.origin.path(opened.stat()) == folder / NAME


def test_a_folder_is_not_a_file(folder):
    (folder / "config.json").mkdir()
    with pytest.raises(NotFoundError, match="not a plain file"):
        OpenedModel(folder).stat("config.json")


def test_a_change_in_mid_read_is_noticed(folder):
    opened = OpenedModel(folder)
    reply = opened.ask(opened.stat())
    (folder / NAME).write_bytes(DATA[:1000])
    with pytest.raises(ChangedError, match=NAME):
        drain(reply)


@pytest.mark.parametrize("name", [NAME, "absent"])
def test_a_copy_of_another_size_or_none_is_refused(folder, name):
    with pytest.raises(ChangedError, match=name):
        FileReader(folder / name).read("", File(NAME, len(DATA) + 1, "key"), 0, 9, timeout=1)
