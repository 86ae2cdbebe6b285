import pytest

from tests.browser.site import REPO, SHARD, Failure, both_backends, model

READ_FOLDER = """async () => {
    const files = {};
    for await (const [name, handle] of await navigator.storage.getDirectory()) {
        files[name] = [...await (await handle.getFile()).bytes()];
    }
    return files;
}"""


@both_backends
def test_list_and_remove(site, hub):
    other = f"{REPO}-2"
    for repo in (REPO, other):
        hub.add(repo, files := model())
    site("preload", REPO)
    assert site.webllm_reads(files, other)
    listed = [
        {"url": site.folder(repo), "complete": True, "size": 3 * SHARD, "files": sorted(files)}
        for repo in (other, REPO)
    ]
    assert site("list") == listed
    hub.down()
    site("remove", REPO)
    assert site("list") == listed[:1]
    assert not site.webllm_has()
    assert site.holds(files, other)


@both_backends
def test_saving_to_a_folder_gives_the_original_files(site, hub):
    hub.add(REPO, files := model(size=1000))
    with pytest.raises(Failure, match=r"not-found: .*Preload it first"):
        site("save", REPO, directory=True)
    site("preload", REPO)
    assert site("save", REPO, directory=True) == sorted(files)
    saved = site.page.evaluate(READ_FOLDER)
    assert {name: bytes(data) for name, data in saved.items()} == files


def test_saving_without_a_folder_downloads_each_file(site, hub):
    hub.add(REPO, files := model(shards=1))
    site("preload", REPO)
    downloads = []
    site.page.on("download", lambda download: downloads.append(download))
    site("save", REPO)
    while len(downloads) < len(files):
        site.page.wait_for_timeout(50)
    assert {got.suggested_filename: got.path().read_bytes() for got in downloads} == files


@both_backends
def test_picked_files_need_no_server(site, hub):
    files = model()
    site.webllm_has()
    site("list")
    hub.down()
    result = site.add_files(files | {"notes.txt": b"not a part of it"})
    assert result["missing"] == []
    assert result["unchecked"] == ["mlc-chat-config.json", "tokenizer.json"]
    assert site.holds(files)


def test_picked_files_save_fetching_them(site, hub):
    hub.add(REPO, files := model(md5=False))
    result = site.add_files({name: files[name] for name in files if "shard_2" not in name})
    assert (result["missing"], result["unchecked"]) == (["params_shard_2.bin"], [])
    assert not site.webllm_has()
    assert site("preload", REPO)["fetched"] == hub.sent(".bin") == SHARD
    assert site.holds(files)


@pytest.mark.parametrize("server", ["up", "down"])
def test_wrong_picked_files_change_nothing(site, hub, server):
    hub.add(REPO, files := model())
    site("preload", REPO)
    site.webllm_has()
    other, name = model(seed=1), "params_shard_1.bin"
    cases = [
        (files | {name: other[name]}, f"corrupt: The picked {name} fails its check"),
        (files | {name: files[name][:-1]}, f"corrupt: The picked {name} fails its check"),
        ({}, "usage: Give addFiles the files"),
    ]
    if server == "up":
        cases += [({"notes.txt": b"?"}, "usage: None of the picked files")]
    else:
        hub.down()
        unhashed = model(md5=False)
        del unhashed[name]
        cases += [
            ({name: files[name]}, "usage: Pick tensor-cache.json too"),
            (unhashed, f"usage: Pick {name} too"),
            ({"tensor-cache.json": b"<html>"}, "corrupt: tensor-cache.json is not an MLC index"),
            ({"tensor-cache.json": b'{"records": []}'}, "corrupt: .*lists no shards"),
        ]
    for picked, message in cases:
        with pytest.raises(Failure, match=message):
            site.add_files(picked)
    assert site.holds(files)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_picked_index_may_have_been_saved_by_an_editor(site, encoding):
    files = model()
    text = files["tensor-cache.json"].decode().replace(", ", ",\r\n")
    site.add_files(files | {"tensor-cache.json": text.encode(encoding)})
    assert site.holds(files)


@both_backends
def test_the_engine_fetches_a_dropped_library_or_config_again(site, hub):
    hub.add(REPO, model())
    hub.add("org/libraries", {"tiny.wasm": b"not a real one"})
    library = site.folder("org/libraries") + "tiny.wasm"

    def engine_fetches():
        """It reads both through its cache, and then fails to compile the library."""
        hub.reset()
        start = "new webllm.MLCEngine({appConfig: config}).reload('id').catch((e) => e.name)"
        assert site.webllm(start, library=library) == "CompileError"
        return [request.file for request in hub.requests if request.file]

    site("preload", REPO)
    assert engine_fetches() == ["tiny.wasm"]
    assert engine_fetches() == []
    assert site("dropLibrary", {"model_lib": library}) == [library]
    assert engine_fetches() == ["tiny.wasm"]
    assert site("dropConfig", REPO) == [site.folder() + "mlc-chat-config.json"]
    assert engine_fetches() == ["mlc-chat-config.json"]
    by_test = """async (cacheBackend) =>
        (await import("/preheat.js")).dropLibrary((url) => url.endsWith(".wasm"), {cacheBackend})"""
    assert site.page.evaluate(by_test, site.backend) == [library]
    assert site.webllm_has()


def test_saving_spares_another_model_in_the_folder(site, hub):
    other = f"{REPO}-2"
    hub.add(REPO, files := model(size=1000))
    hub.add(other, model(seed=1, size=1000))
    for repo in (REPO, other):
        site("preload", repo)
    for _ in range(2):
        site("save", REPO, directory=True)
    with pytest.raises(Failure, match=r"usage: .*already has another .*empty folder"):
        site("save", other, directory=True)
    saved = site.page.evaluate(READ_FOLDER)
    assert {name: bytes(data) for name, data in saved.items()} == files


def test_picked_shards_do_not_meet_the_tokenizer_of_another_version(site):
    def without_tokenizer(files):
        return {name: data for name, data in files.items() if name != "tokenizer.json"}

    site.add_files(old := model())
    site.add_files(without_tokenizer(old))
    assert "tokenizer.json" in site("list")[0]["files"]
    site.add_files(new := without_tokenizer(model(seed=1)))
    assert site("list")[0]["files"] == sorted(new)


@both_backends
def test_storage_that_the_user_has_blocked_is_named(site):
    site.page.evaluate("""() => {
        const refuse = () => { throw new DOMException("blocked", "SecurityError"); };
        caches.open = async () => refuse();
        indexedDB.open = refuse;
    }""")
    for call in (["list"], ["preload", REPO], ["remove", REPO], ["dropConfig", REPO]):
        with pytest.raises(Failure, match=r"storage: .*blocked.*allowed to store"):
            site(*call)
