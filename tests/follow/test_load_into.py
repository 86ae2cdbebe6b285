"""`Model.load_into`: in place, only what changed, and all or nothing."""

import copy
import itertools

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import preheat
from preheat._frameworks import torch_modules
from tests.support import faults, models

NUMBERS = itertools.count()
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


@pytest.fixture
def saved(tmp_path):
    """The opened checkpoint of a dict of tensors, or of a transformers model."""

    def save(thing):
        folder = tmp_path / f"saved{next(NUMBERS)}"
        if isinstance(thing, dict):
            folder.mkdir()
            safetensors.torch.save_file(state_of(thing), folder / "model.safetensors")
        else:
            thing.save_pretrained(folder)
        return preheat.open(folder, "numpy")

    return save


def state_of(thing):
    tensors = thing if isinstance(thing, dict) else thing.state_dict()
    return {name: tensor.detach().clone().contiguous() for name, tensor in tensors.items()}


def small():
    return nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3), nn.Linear(3, 7, bias=False))


def built(kind="LlamaForCausalLM", **options):
    kind = getattr(transformers, kind)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 4, "vocab_size": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 1}
    return kind(kind.config_class(**sizes | heads | {"eos_token_id": 2} | options)).eval()


def test_only_what_changed_is_written_and_in_place(saved):
    module = small()
    new = state_of(module)
    new["0.bias"][1] += 1
    new["1.num_batches_tracked"] += 1
    before = module.state_dict(keep_vars=True)
    places = {name: (tensor.data_ptr(), tensor._version) for name, tensor in before.items()}

    version = saved(new)
    assert version.load_into(module) == ["0.bias", "1.num_batches_tracked"]
    models.assert_same(module.state_dict(), new)
    for name, tensor in module.state_dict(keep_vars=True).items():
        assert tensor is before[name]
        assert tensor.data_ptr() == places[name][0]
        assert (tensor._version > places[name][1]) == (name in ("0.bias", "1.num_batches_tracked"))
    assert module[0].bias.requires_grad
    assert version.load_into(module) == []


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.data[2, 4].add_(1),
        lambda weight: weight.detach().numpy().fill(1),
        lambda weight: setattr(weight, "data", weight.data.flip(0)),
        lambda weight: weight.data[0, 0].neg_(),  # 0.0 == -0.0
    ],
)
def test_what_the_owner_wrote_meanwhile_is_seen(saved, write, monkeypatch):
    monkeypatch.setattr(torch_modules, "_STEP", 16)
    module, new = small(), state_of(small())
    new["0.weight"][0, 0], new["0.bias"][0] = 0.0, torch.nan
    version = saved(new)
    version.load_into(module)
    write(module[0].weight)
    assert version.load_into(module) == ["0.weight"]
    models.assert_same(module.state_dict(), new)


def test_floats_are_converted_and_compared_as_the_module_holds_them(saved):
    module, new = small().bfloat16(), state_of(small())
    saved(new).load_into(module)
    models.assert_same(module[0].weight, new["0.weight"].bfloat16())
    new["0.weight"] = new["0.weight"].bfloat16().float() * (1 + 1e-6)
    assert saved(new).load_into(module) == []


def test_strided_empty_and_inference_tensors(saved):
    def make():
        module = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
        module.register_buffer("empty", torch.empty(0, 3))
        module.register_buffer("mask", torch.rand(9)[1::2] > 0.5)
        module.register_buffer("odd", torch.rand(9, dtype=torch.bfloat16)[1:5])
        module.register_buffer("waves", torch.rand(3, dtype=torch.complex64))
        return module

    with torch.inference_mode():
        frozen = make()
    new = state_of(make())
    saved(new).load_into(frozen)
    models.assert_same(state_of(frozen), new)
    with torch.inference_mode():
        saved(new).load_into(module := make())
    models.assert_same(state_of(module), new)
    assert module.weight.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda new: new.pop("2.weight"), "gives no '2.weight'"),
        (lambda new: new.update(more=torch.ones(1)), "module has no 'more'"),
        (lambda new: new.update({"2.weight": torch.ones(1, 3)}), r"shape \[1, 3\] in the source"),
        (lambda new: new.update({"2.weight": torch.ones(7, 3).to(torch.int8)}), "is torch.int8"),
        (lambda new: new.update({"2.weight": new["2.weight"].to(torch.float8_e4m3fn)}), "float8"),
    ],
)
def test_a_source_that_does_not_fit_changes_nothing(saved, spoil, message):
    module, new = small(), state_of(small())
    before = state_of(module)
    spoil(new)
    with pytest.raises(preheat.FormatError, match=message):
        saved(new).load_into(module)
    models.assert_same(module.state_dict(), before)


def test_a_failed_hash_changes_nothing(hub):
    files = models.llama(shards=2, width=128)
    hub.add("org/model", files)
    last = "model-00002-of-00002.safetensors"
    hub.fail(faults.flip(), path=last, at=len(files[last]) - 1, times=None)
    module = built(hidden_size=128, intermediate_size=256, vocab_size=256)
    before = state_of(module)
    with preheat.open("hf://org/model") as version:
        with pytest.raises(preheat.IntegrityError):
            version.load_into(module)
        models.assert_same(module.state_dict(), before)
        hub.heal()
        version.load_into(module)
    models.assert_same(module.state_dict(), models.reference(files))


def test_ctrl_c_waits_for_the_last_tensor(saved, monkeypatch):
    write, calls = torch_modules._write, itertools.count()

    def interrupted(update):
        if next(calls) == 1:
            raise KeyboardInterrupt
        write(update)

    monkeypatch.setattr(torch_modules, "_write", interrupted)
    module, new = small(), state_of(small())
    with pytest.raises(KeyboardInterrupt):
        saved(new).load_into(module)
    models.assert_same(module.state_dict(), new)


def test_without_strict_it_takes_what_both_have_but_not_nothing(saved):
    module = small()
    version = saved({"0.bias": torch.ones(3), "other": torch.ones(1)})
    assert version.load_into(module, strict=False) == ["0.bias"]
    with pytest.raises(preheat.FormatError, match="module has no 'other'"):
        version.load_into(module, names="other", strict=False)
    with pytest.raises(preheat.UsageError, match=r"Give a torch\.nn\.Module"):
        version.load_into(module.state_dict())


def test_what_cannot_be_written_in_place_is_refused(saved):
    version, module = saved(state_of(small())), small()
    with pytest.raises(preheat.UsageError, match="meta device"):
        version.load_into(small().to("meta"), strict=False)
    module[0].bias.data = torch.ones(1).expand(3)
    with pytest.raises(preheat.UsageError, match="cannot be written in place"):
        version.load_into(module)
    module = small()
    module.register_state_dict_post_hook(lambda _, state, *rest: state.update(state_of(state)))
    with pytest.raises(preheat.UsageError, match="cannot be written in place"):
        version.load_into(module)


def test_ties_are_kept_whichever_name_the_source_has(saved):
    module, new = built(tie_word_embeddings=True), state_of(built(tie_word_embeddings=True))
    for left_out in (HEAD, EMBEDDING, None):
        module.lm_head.weight.data.zero_()
        changed = saved({n: t for n, t in new.items() if n != left_out}).load_into(module)
        assert {HEAD, EMBEDDING} <= set(changed)
        assert module.lm_head.weight is module.model.embed_tokens.weight
        models.assert_same(module.state_dict(), new)
    with pytest.raises(preheat.FormatError, match="different values"):
        saved(built(tie_word_embeddings=False)).load_into(module)
    models.assert_same(module.state_dict(), new)


def test_a_head_that_has_come_untied_is_not_left_stale(saved):
    module, new = built(tie_word_embeddings=True), built(tie_word_embeddings=True)
    module.lm_head.weight = nn.Parameter(module.lm_head.weight.detach().clone())
    saved(new).load_into(module)
    models.assert_same(module.state_dict(), new.state_dict())
    with pytest.raises(preheat.FormatError, match=f"gives no '{HEAD}'"):
        saved(new).load_into(built(tie_word_embeddings=False))


def test_the_base_models_prefix_comes_and_goes(saved):
    whole, body = built(tie_word_embeddings=True), built("LlamaModel")
    saved(whole).load_into(body)
    models.assert_same(body.state_dict(), whole.model.state_dict())
    saved(body := built("LlamaModel")).load_into(whole)
    models.assert_same(whole.model.state_dict(), body.state_dict())


def test_experts_are_fused_as_transformers_fuses_them(saved):
    module, new = (built("MixtralForCausalLM", num_local_experts=11) for _ in range(2))
    version = saved(new)
    assert not set(version.keys()) <= set(new.state_dict())
    version.load_into(module)
    models.assert_same(module.state_dict(), new.state_dict())
    assert version.load_into(module) == saved(new.state_dict()).load_into(module) == []


def test_wrappers_on_either_side(saved):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    module, new = built(tie_word_embeddings=True), built(tie_word_embeddings=True)
    inner = copy.deepcopy(module)
    inner.model.layers[1] = checkpoint_wrapper(inner.model.layers[1])
    wrapped = nn.DataParallel(nn.ModuleDict({"_orig_mod": inner}))  # as torch.compile names it
    saved(new).load_into(wrapped)
    saved(wrapped.state_dict()).load_into(module)
    models.assert_same(module.state_dict(), new.state_dict())


@pytest.mark.parametrize("rank", [0, 1])
def test_a_module_that_holds_one_stage(saved, rank):
    version = saved(built(tie_word_embeddings=True))
    with torch.device("meta"):
        module = built(tie_word_embeddings=True)
    tensors = preheat.load(version.source, stage=(rank, 2))
    zeros = {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}
    module.load_state_dict(zeros, strict=False, assign=True)
    with pytest.raises(preheat.UsageError, match="select just the stage"):
        version.load_into(module)
    assert set(version.load_into(module, stage=(rank, 2))) == set(tensors)
    models.assert_same({n: t for n, t in module.state_dict().items() if not t.is_meta}, tensors)
    with pytest.raises(preheat.FormatError, match="strict=False"):
        version.load_into(built(tie_word_embeddings=True), stage=(rank, 2))


def test_a_rank_of_a_sharded_module_takes_its_own_rows(saved):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    try:
        module, new = (
            fully_shard(nn.Linear(4, 5), mesh=init_device_mesh("cpu", (2,))),
            nn.Linear(4, 5),
        )
        version = saved(new.state_dict())
        assert version.load_into(module) == ["weight", "bias"]
        models.assert_same(module.weight.to_local(), new.weight[3:])
        assert version.load_into(module) == []
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="there is no accelerator")
def test_on_an_accelerator(saved):
    module, new = small().to(torch.accelerator.current_accelerator()), state_of(small())
    version = saved(new)
    version.load_into(module)
    models.assert_same(module.state_dict(), new)
    assert version.load_into(module) == []
