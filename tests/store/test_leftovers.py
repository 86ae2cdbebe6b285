import builtins
import errno
import shutil

from preheat._store import DiskStore

KEY = "0" * 32


def test_a_mirror_is_left_over_only_if_its_ledger_is_seen_not_to_name_it(tmp_path, monkeypatch):
    store = DiskStore(tmp_path)
    (mirror := store.hold(KEY, 4, create=True)).close()
    shutil.copy(mirror.path, old := store.files / f"{KEY}.{'0' * 16}.data")
    assert store.leftovers() == [old]

    def refuse(*arguments, **options):
        raise OSError(errno.EMFILE, "Too many open files")

    with monkeypatch.context() as patch:
        patch.setattr(builtins, "open", refuse)
        found = store.leftovers()
    assert mirror.path not in found
