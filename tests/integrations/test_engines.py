"""The plug-ins' logic, with no engine. tests/engines runs them in the real ones."""

import asyncio
import json
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import torch

import preheat
from preheat.integrations import _sglang, _vllm_arguments
from preheat.integrations._engines import (
    FOLDERS,
    EngineModel,
    RankState,
    RankWeights,
    models_in,
    stage_filter,
)
from preheat.integrations._vllm_follow import ServerFollower
from preheat.integrations.vllm import reload
from tests.integrations.common import python, tokenizer_files, with_config
from tests.support import faults, models

SOURCE = "hf://org/tiny"
FILES = models.llama(shards=2) | tokenizer_files()


class Absent(torch.nn.Identity):
    pass


def rank_with(layers, *, top="model", stack="layers", is_first=False):
    def part(is_here):
        return torch.nn.Linear(1, 1) if is_here else Absent()

    stacked = torch.nn.ModuleList(part(number in layers) for number in range(12))
    inner = torch.nn.ModuleDict({"embed_tokens": part(is_first), stack: stacked})
    return torch.nn.ModuleDict({top: inner, "lm_head": part(not is_first)})


@pytest.mark.parametrize("tied", [True, False])
def test_a_rank_does_without_what_its_model_has_no_place_for(tied):
    wants = stage_filter(
        rank_with([10, 11]), Absent, types.SimpleNamespace(tie_word_embeddings=tied)
    )
    assert [n for n in range(13) if wants(f"model.layers.{n}.mlp.weight")] == [10, 11, 12]
    assert wants("model.embed_tokens.weight") == tied
    assert all(map(wants, ["lm_head.weight", "model.norm.weight", "vision.layers.1.weight"]))


def test_names_without_the_outermost_module():
    wants = stage_filter(rank_with([1], top="transformer", stack="h"), Absent, None)
    assert [n for n in range(12) if wants(f"h.{n}.attn.weight")] == [1]


@pytest.mark.parametrize("origin", ["hub", "minio", "nginx", "signed", "local"])
def test_a_worker_gets_its_tensors_of_the_version_that_was_pinned(request, hub, tmp_path, origin):
    hub.add("org/tiny", FILES)
    if origin in ("minio", "nginx"):
        typed = request.getfixturevalue(origin).put(FILES, "m")
    else:
        signed = hub.plain_url("org/tiny").replace("//", "//user:secret@")
        typed = {"hub": "org/tiny", "signed": signed}.get(origin)
        typed = typed or str(models.write(FILES, tmp_path / "m"))
    version = EngineModel.pin(typed, None, front := preheat.Cache())
    folder = version.folder(front)
    assert origin == "local" or not list(Path(folder).glob("model*"))
    assert json.loads(Path(folder, "config.json").read_text()) == version.config(front)
    assert ("secret" in version.text, "secret" in str(version.source)) == (
        origin == "signed",
        False,
    )

    if origin == "hub":
        hub.add("org/tiny", models.llama(seed=1))
    sent = models_in(json.loads(json.dumps({folder: version})))[folder]
    got = dict(sent.stream(preheat.Cache(tmp_path / "worker"), lambda name: ".2." in name))
    models.assert_same(got, models.layers_of(models.reference(FILES), [2]))


def test_a_rank_is_ready_only_for_checked_weights_that_fit(hub, cache):
    def pushed(files):
        return EngineModel(SOURCE, hub.add("org/tiny", files))

    rank = RankWeights(first := pushed(FILES), cache, bool)
    assert rank.prepare(first, wait=False) is RankState.LOADED
    for files, why in [
        (models.llama(layers=3), "tensor 'model.layers.3"),
        (models.llama(width=32), "tensor"),
        (with_config(FILES, rms_norm_eps=0.5), "config's 'rms_norm_eps'"),
    ]:
        with pytest.raises(preheat.UsageError, match=why):
            rank.prepare(pushed(files), wait=True)

    new = pushed(files := with_config(models.llama(seed=1, dtype="BF16"), use_cache=False))
    hub.fail(faults.flip(), path="*.safetensors", at=200_000, times=None)
    with pytest.raises(preheat.IntegrityError):
        rank.prepare(new, wait=True)
    hub.heal()
    assert rank.prepare(new, wait=True) is RankState.READY
    hub.down()
    models.assert_same(dict(new.stream(cache, bool)), models.reference(files))


@pytest.mark.parametrize("follows", [True, False])
def test_only_a_rank_that_follows_removes_the_versions_that_it_has_left(hub, cache, follows):
    first = hub.add("org/tiny", FILES)
    EngineModel(SOURCE, first).folder(cache)
    rank = RankWeights(EngineModel(SOURCE, first), cache, bool, follows=follows)
    commits = [hub.add("org/tiny", models.llama(seed=seed)) for seed in (1, 2, 3)]
    for commit in commits:
        rank.prepare(version := EngineModel(SOURCE, commit), wait=True)
        left = [rank._loaded_lease, rank._next_lease]
        rank = RankWeights(version, cache, bool, follows=follows)
        for lease in filter(None, left):  # once dropped, another thread would close it
            lease.close()
    assert {model.revision for model in cache.list()} == {first, *commits[follows:]}


def test_the_slowest_rank_counts():
    assert RankState.of(["loaded", "fetching", "ready"]) is RankState.FETCHING
    assert RankState.of(["loaded", "ready"]) is RankState.READY
    with pytest.raises(preheat.Error, match="No room"):
        RankState.of(["ready", "No room"])


def test_a_reload_clears_all_that_the_old_weights_computed(hub):
    hub.add("org/tiny", FILES)
    engine = (llm := mock.Mock()).llm_engine
    engine.vllm_config.load_config.model_loader_extra_config = {FOLDERS: {}}
    engine.has_unfinished_requests.return_value, llm.collective_rpc.return_value = False, ["ready"]
    reload(llm, SOURCE)
    assert llm.mock_calls[-2:] == [
        mock.call.reset_prefix_cache(reset_connector=True),
        mock.call.llm_engine.reset_encoder_cache(),
    ]


def test_sglang_updates_from_the_folder_that_it_started_with(cache, tmp_path, monkeypatch):
    loader = mock.Mock(_get_weights_iterator=lambda _, source: source.model_or_path)
    module = types.SimpleNamespace(DefaultModelLoader=loader)
    monkeypatch.setitem(sys.modules, "sglang.srt.model_loader.loader", module)
    folder = str(models.write(FILES, tmp_path / "m"))
    monkeypatch.setattr(_sglang, "_models", {folder: EngineModel.pin(folder, None, cache)})
    _sglang._extend_loader.__wrapped__()
    models.write(models.llama(seed=1, shards=2), tmp_path / "m")
    loader.load_config.is_preheat_update = True
    assert loader._get_weights_iterator(loader, mock.Mock(model_or_path=folder)) == folder


class Server:
    """As much of an `AsyncLLM` as a follower uses, with one rank."""

    def __init__(self, rank):
        self.rank, self.calls = rank, asyncio.Queue()

    async def collective_rpc(self, method, args):
        if method != "preheat_fetch":
            return self.calls.put_nowait((method, args[1]))
        state = self.rank.prepare(EngineModel(*args[:2]), wait=args[2])
        if state is RankState.LOADED:
            self.calls.put_nowait("loaded")
        return [state.value]

    def __getattr__(self, name):
        async def call(*_, **options):
            if name != "is_paused":
                self.calls.put_nowait((name, options.get("mode")))

        return call


def test_a_server_reloads_between_requests_once_its_ranks_have_fetched(hub, cache, monkeypatch):
    monkeypatch.setattr("preheat._cache.following.follower._CHECK_HUB_EVERY", 0.01)
    rank = RankWeights(EngineModel(SOURCE, hub.add("org/tiny", FILES)), cache, bool)

    async def main():
        task = asyncio.create_task(
            ServerFollower(SOURCE, None, cache).follow(server := Server(rank))
        )
        assert await server.calls.get() == "loaded"
        commit = hub.add("org/tiny", files := models.llama(seed=1))
        assert await server.calls.get() == ("pause_generation", "wait")
        got = preheat.Cache(offline=True).load(f"{SOURCE}@{commit}")
        models.assert_same(got, models.reference(files))
        assert [await server.calls.get() for _ in range(3)] == [
            ("preheat_reload", commit),
            ("update_weight_version", None),
            ("resume_generation", None),
        ]
        task.cancel()

    asyncio.run(main())


@pytest.fixture
def redirected(monkeypatch):
    """`redirected(**arguments)` is vLLM's arguments once the plug-in has seen them."""
    config = types.SimpleNamespace(_read_safetensors_metadata_in_dir=lambda path: {})
    monkeypatch.setitem(sys.modules, "vllm.transformers_utils.config", config)
    monkeypatch.setattr(_vllm_arguments, "_shown_folders", {})
    defaults = {"config_format": "auto", "tokenizer_mode": "auto", "model_loader_extra_config": {}}
    defaults |= {"expert_placement_strategy": "linear", "enable_ep_weight_filter": False}
    unset = "hf_token revision tokenizer tokenizer_revision served_model_name speculative_config"

    def redirected(**arguments):
        args = types.SimpleNamespace(**dict.fromkeys(unset.split()) | defaults | arguments)
        _vllm_arguments.redirect(args)
        args.headers = config._read_safetensors_metadata_in_dir(Path(args.model))
        return args

    return redirected


def test_vllm_gets_a_folder_that_is_no_model_and_the_headers_apart(hub, redirected):
    commit = hub.add("org/tiny", FILES, branch="v2", private="hf_secret")
    args = redirected(model="org/tiny", revision="v2", hf_token="hf_secret")
    assert {path.name for path in Path(args.model).iterdir()} == {"config.json", *tokenizer_files()}
    assert args.model_loader_extra_config == {FOLDERS: {args.model: [SOURCE, commit]}}
    assert (args.served_model_name, args.revision) == ("org/tiny", None)
    assert args.headers["lm_head.weight"] == {"dtype": "F32", "shape": [256, 64]}
    before = dict(vars(args))
    _vllm_arguments.redirect(args)
    assert vars(args) == before


def test_vllm_reads_other_formats_itself_from_a_whole_folder(hub, redirected):
    hub.add("org/tiny", files := {"config.json": b"{}", "pytorch_model.bin": b"pickle"})
    weights = models.llama()["model.safetensors"]
    hub.add("org/native", {"params.json": b"{}", "consolidated.safetensors": weights})
    assert models.read(Path(redirected(model=SOURCE).model)) == files
    assert redirected(model="org/native").config_format == "mistral"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": f"{SOURCE}@a", "revision": "b"}, "leave out --revision"),
        ({"model": SOURCE, "model_loader_extra_config": {"follow": "yes"}}, "true"),
        (
            {"model": f"{SOURCE}@{'a' * 40}", "model_loader_extra_config": {"follow": True}},
            "pinned",
        ),
    ],
)
def test_refusals(redirected, arguments, message):
    with pytest.raises(preheat.UsageError, match=message):
        redirected(**arguments)


def test_the_entry_points_import_nothing_of_preheat_and_survive_any_engine():
    script = """
import sys, _preheat_plugins
sys.modules.update(vllm=None, sglang=None)
_preheat_plugins.vllm(), _preheat_plugins.sglang()
print("preheat" in sys.modules)
"""
    assert python("-c", script) == "False\n"
