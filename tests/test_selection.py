import fnmatch
import itertools
import pickle
import re

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from preheat._errors import NotFoundError, UsageError
from preheat._selection import Architecture, Selection
from preheat._units import format_ranges
from tests.architectures import ARCHITECTURES, LAYERS, save, stack, weights

LLAMA = ARCHITECTURES["llama"]
GEMMA = ARCHITECTURES["gemma3"]
every_table = pytest.mark.parametrize("table", ARCHITECTURES.values(), ids=ARCHITECTURES)


def model(names, **options):
    """`names` may map to sizes; otherwise every tensor is one byte."""
    sizes = names if isinstance(names, dict) else dict.fromkeys(names, 1)
    return Architecture(list(names), sizes=lambda: sizes, **options)


def without_sizes(names, **options):
    return Architecture(names, sizes=lambda: pytest.fail("asked for sizes"), **options)


def select(architecture, **options):
    return architecture.select(Selection.of(**options, by_layer=True))


def plain(layers, prefix="layers"):
    return [f"{prefix}.{number}.weight" for number in layers]


# Forms


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        (8, [8]),
        (0, [0]),
        (np.int32(8), [8]),
        (np.array(8), [8]),
        (np.arange(2, 4), [2, 3]),
        ([11, 2, 2], [2, 11]),
        ({1}, [1]),
        ([0, range(3, 5), "7:9"], [0, 3, 4, 7, 8]),
        (range(8, 12), [8, 9, 10, 11]),
        (range(0, 13, 5), [0, 5, 10]),
        (range(2, -1, -1), [0, 1, 2]),
        (slice(10, None), [10, 11]),
        (slice(None, None, 6), [0, 6]),
        ("8", [8]),
        ("08", [8]),
        ("8:12", [8, 9, 10, 11]),
        ("10:", [10, 11]),
        (":2", [0, 1]),
        (" 1, 3, 8 : 10,", [1, 3, 8, 9]),
    ],
)
def test_forms_of_layers(layers, expected):
    assert select(without_sizes(sorted(plain(range(12)))), layers=layers) == plain(expected)


@pytest.mark.parametrize(
    "forms",
    [[(1, 4), [1, 4], "1/4", " 1 / 4 ", (np.int8(1), 4)], [range(10), "0:10", slice(0, 10)]],
)
def test_forms_of_a_stage_are_one_value(forms):
    assert len({Selection.of(stage=form) for form in forms}) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": "8-12"}, "write 8:13 for layers 8 to 12"),
        ({"layers": "8..12"}, "write 8:13"),
        ({"stage": "0-9"}, "write 0:10"),
        ({"layers": -1}, "negative"),
        ({"layers": "-2:"}, "negative"),
        ({"layers": range(-1, 3)}, "negative"),
        ({"layers": True}, "Give a layer"),
        ({"layers": np.array([True, False])}, "Give a layer"),
        ({"layers": 1.0}, "Give a layer"),
        ({"layers": b"1"}, "Give a layer"),
        ({"layers": "1 2"}, "Give a layer"),
        ({"layers": "1/4"}, "Give a layer"),
        ({"layers": ""}, "Give a layer"),
        ({"layers": "9" * 100_000}, "Give a layer"),
        ({"layers": []}, "empty"),
        ({"layers": "4:4"}, "empty"),
        ({"layers": ":0"}, "empty"),
        ({"layers": range(5, 2)}, "empty"),
        ({"layers": range(10**30)}, "no model has"),
        ({"layers": 10**5000}, "no model has"),
        ({"layers": itertools.count()}, "no model has"),
        ({"stage": "0:99999999999"}, "no model has"),
        ({"stage": "4/4"}, "the last is 3/4"),
        ({"stage": (0, 0)}, "one stage or more"),
        ({"stage": (-1, 4)}, "negative"),
        ({"stage": (False, True)}, "0/4"),
        ({"stage": 1}, "0/4"),
        ({"stage": "1"}, "0/4"),
        ({"stage": (0, 1, 2)}, "0/4"),
        ({"stage": range(0, 8, 2)}, "follow one another"),
        ({"layers": 0, "stage": (0, 2)}, "not both"),
        ({"names": []}, "empty"),
        ({"names": [1]}, "glob"),
        ({"stack": 1}, "model.layers"),
    ],
)
def test_a_wrong_form_shows_the_right_one(options, message):
    with pytest.raises(UsageError, match=re.escape(message)) as raised:
        Selection.of(**options)
    assert len(str(raised.value)) < 400


@pytest.mark.parametrize(
    "options", [{"layers": "1,3:"}, {"stage": "1/4"}, {"stage": ":4"}, {"names": "a*"}]
)
def test_a_selection_can_be_rebuilt_and_sent(options):
    selection = Selection.of(**options, stack="h")
    assert not selection.is_all
    assert Selection.of(**vars(selection)) == selection == pickle.loads(pickle.dumps(selection))


def test_a_stack_alone_narrows_nothing():
    assert Selection.of().is_all
    assert Selection.of(stack="h", by_layer=True).is_all


@given(st.sets(st.integers(0, 40), min_size=1))
def test_printed_ranges_can_be_typed_back(numbers):
    selection = Selection.of(layers=format_ranges(numbers))
    assert model(plain(range(41))).layers_for(selection) == sorted(numbers)


@given(st.sampled_from(["layers", "stage", "names", "stack"]), st.text("0123:/,-. *[]h\n"))
def test_any_text_selects_or_gets_a_clear_error(option, text):
    names = plain([1, 2, 3, 10], "h")
    try:
        chosen = select(model(names), **{option: text})
    except (UsageError, NotFoundError):
        return
    assert set() < set(chosen) <= set(names)


# The table of architectures


@every_table
def test_the_table_is_what_transformers_saves(table, tmp_path):
    tensors = safetensors.numpy.load_file(save(table, tmp_path) / "model.safetensors")
    assert sorted(tensors) == table.names
    assert model({name: array.nbytes for name, array in tensors.items()}).stack == table.stack


@every_table
@pytest.mark.parametrize(
    "layers", [range(2), range(2, 4), range(4, LAYERS), range(LAYERS)], ids=str
)
def test_what_each_stage_gets(table, layers):
    architecture = model(table.names, tied=table.tied)
    assert sorted(select(architecture, stage=layers)) == sorted(table.stage(layers))
    assert sorted(select(architecture, layers=layers)) == sorted(table.layers(layers))


@every_table
@pytest.mark.parametrize("world", range(1, LAYERS + 1))
def test_ranks_get_their_runs(table, world):
    architecture = model(table.names, tied=table.tied)
    runs = architecture.stages(world)
    assert [number for run in runs for number in run] == list(range(LAYERS))
    for rank, run in enumerate(runs):
        assert set(select(architecture, stage=(rank, world))) == table.stage(run)


def test_layer_order():
    names = ["embed.weight", *plain(range(12)), "lm_head.weight", "norm.weight"]
    assert select(model(sorted(names))) == names


def test_a_tied_embedding_comes_when_it_is_used():
    architecture = model(["embed.weight", *plain(range(2)), "norm.weight"])
    assert select(architecture, stage="0:1") == ["embed.weight", "layers.0.weight"]
    assert select(architecture, stage="1:") == ["layers.1.weight", "embed.weight", "norm.weight"]


# Sides. Each row: the main stack, `tied`, then the modules that the first stage gets, those that
# every stage gets, and those that the last gets.
SIDES = {
    "gguf": ("blk", None, "token_embd", "rope_freqs", "output_norm output"),
    "gguf-tied": ("blk", None, "token_embd", "", "output_norm token_embd"),
    "neox": ("gpt_neox.layers", None, "gpt_neox.embed_in", "", "embed_out"),
    "head-kept-for-embedding": ("model.layers", True, "lm_head", "", "lm_head"),
    "tied-and-head-saved": ("h", True, "wte", "", "lm_head wte"),
    "untied-with-no-head": ("layers", False, "embed_tokens", "", "norm"),
    "classifier-with-tied-config": ("h", True, "wte", "", "score"),
    "unknown": ("h", False, "wte mystery extra.0", "", "lm_head mystery extra.0"),
    "mtp": ("layers", False, "embed_tokens", "", "lm_head mtp.layers.0.mlp mtp.fc"),
    "bloom": ("h", None, "word_embeddings word_embeddings_layernorm", "", "ln_f word_embeddings"),
    "lfm2": ("layers", False, "embed_tokens embedding_norm", "", "embedding_norm lm_head"),
    "bert-masked": (
        "bert.encoder.layer",
        None,
        "bert.embeddings.word_embeddings bert.embeddings.position_embeddings",
        "",
        "bert.pooler.dense cls.predictions.transform.dense bert.embeddings.word_embeddings",
    ),
    "roberta-masked": (
        "encoder.layer",
        None,
        "embeddings.word_embeddings embeddings.LayerNorm",
        "",
        "lm_head.dense embeddings.word_embeddings",
    ),
    "bert-bare": ("encoder.layer", None, "embeddings.word_embeddings", "", "pooler.dense"),
    "deberta": (
        "encoder.layer",
        None,
        "embeddings.word_embeddings",
        "encoder.rel_embeddings encoder.LayerNorm",
        "classifier",
    ),
    "bart-with-no-shared": (
        "decoder.layers",
        None,
        "encoder.embed_tokens encoder.layers.0",
        "",
        "encoder.embed_tokens",
    ),
    "t5-by-its-encoder": ("encoder.block", False, "shared", "", "decoder.block.0 lm_head shared"),
    "whisper-turbo": (
        "encoder.layers",
        None,
        "encoder.embed_positions decoder.embed_tokens",
        "",
        "decoder.embed_tokens decoder.embed_positions decoder.layers.0",
    ),
    "qwen-vl": (
        "model.layers",
        None,
        "visual.blocks.0 visual.merger.mlp.0 visual.norm visual.head model.embed_tokens",
        "",
        "model.embed_tokens",
    ),
    "flux": (
        "transformer_blocks",
        None,
        "x_embedder context_embedder",
        "time_text_embed.text_embedder",
        "single_transformer_blocks.0 norm_out.linear proj_out",
    ),
    "lumina": (
        "layers",
        None,
        "x_embedder",
        "time_embedder.mlp.0 cap_embedder.1 cond_norm",
        "final_layer.linear",
    ),
    "wan": (
        "blocks",
        None,
        "patch_embedding",
        "condition_embedder.time_embedder.linear_1 condition_embedder.text_embedder.linear_1",
        "proj_out",
    ),
    "pixart": (
        "transformer_blocks",
        None,
        "",
        "adaln_single.linear caption_projection",
        "proj_out",
    ),
    "flux-single": ("single_transformer_blocks", None, "transformer_blocks.0", "", "proj_out"),
}


@pytest.mark.parametrize(("prefix", "tied", "first", "every", "last"), SIDES.values(), ids=SIDES)
def test_sides(prefix, tied, first, every, last):
    layers = plain(range(3), prefix)
    architecture = model(sorted({*layers, *weights(f"{first} {every} {last}")}), tied=tied)
    for rank, extra in enumerate([first, "", last]):
        expected = [layers[rank], *weights(f"{extra} {every}")]
        assert sorted(select(architecture, stage=(rank, 3))) == sorted(expected)


def test_a_quantised_embedding_goes_with_its_scale():
    embedding = ["transformer.embd.q_scale", "transformer.embd.q_weight"]
    architecture = model([*embedding, "transformer.h.0.q_weight", "transformer.h.1.q_weight"])
    assert select(architecture, stage="1/2") == ["transformer.h.1.q_weight", *embedding]


def test_a_bias_that_each_layer_has_is_not_shared():
    names = stack("block", 3, ["relative_attention_bias.weight"])
    assert select(model(names), stage="1/3") == [names[1]]


# Stacks


@pytest.mark.parametrize(
    ("pattern", "prefix"),
    [
        ("{}.weight", ""),
        ("scales.{}", "scales"),
        ("a1.b_2.h.{}.experts.7.w", "a1.b_2.h"),
        ("0.auto_model.encoder.layer.{}.w", "0.auto_model.encoder.layer"),
        ("model/layers/{}/kernel", "model/layers"),
        ("params.layers_{}.kernel", "params.layers"),
        ("line\nbreak.{}.w", "line\nbreak"),
    ],
)
def test_layers_under_any_prefix(pattern, prefix):
    names = [pattern.format(number) for number in range(12)]
    architecture = without_sizes(sorted(names))
    assert (architecture.stack, architecture.stacks) == (prefix, [prefix])
    assert select(architecture) == names
    assert [architecture.layer_of(name) for name in names] == architecture.layers == [*range(12)]


def test_a_lone_layer_is_not_counted_by_its_experts():
    assert model(stack("model.layers.7.experts", 4, ["w"])).layers == [7]


def test_the_main_stack_has_the_most_bytes_not_the_most_layers():
    sizes = dict.fromkeys(plain(range(9), "a"), 1) | dict.fromkeys(plain(range(2), "b"), 5)
    for architecture in (model(sizes), model(sizes, bounds=lambda names: (0, 19))):
        assert architecture.stack == "b"
        assert architecture.layer_of("a.0.weight") is None


def test_sizes_are_not_asked_for_when_bounds_settle_the_stack():
    def bounds(names):
        return (100, 200) if names[0].startswith("language") else (0, 99)

    architecture = without_sizes(GEMMA.names, bounds=bounds)
    assert set(select(architecture, stage="2:4")) == GEMMA.stage(range(2, 4))


def test_names_and_a_given_stack_need_no_sizes():
    assert len(select(without_sizes(GEMMA.names), names="*projector*")) == 2
    assert len(select(without_sizes(GEMMA.names), layers=1, stack="vision_tower")) == 16
    assert without_sizes(GEMMA.names, stack="vision_tower.encoder.layers").layers == [0, 1]


def test_sizes_are_asked_for_once():
    calls = []
    sizes = dict.fromkeys(GEMMA.names, 1)
    architecture = Architecture(GEMMA.names, sizes=lambda: calls.append(1) or sizes)
    for rank in range(3):
        select(architecture, stage=(rank, 3))
    assert calls == [1]


def test_stages_of_a_vision_tower_put_the_language_model_last():
    first = select(model(GEMMA.names), stage="0/2", stack="vision_tower")
    last = select(model(GEMMA.names), stage="1/2", stack="vision_tower")
    assert {*first, *last} == set(GEMMA.names)
    assert GEMMA.stage(range(1, LAYERS)) <= set(last)
    assert not GEMMA.layers(range(LAYERS)) & set(first)


# Names


def test_names_and_layers_must_both_match():
    chosen = select(model(LLAMA.names), layers="4:", names=["*.up_proj.*", "lm_head.weight"])
    assert chosen == [f"model.layers.{number}.mlp.up_proj.weight" for number in (4, 5)]


def test_an_exact_name_is_no_glob():
    architecture = model(["w[0]", "w0", "w1", "a,b"])
    assert select(architecture, names=["w[0]", "a,b"]) == ["w[0]", "a,b"]
    assert select(architecture, names="w[01]") == ["w0", "w1"]


# Errors that need the model


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"layers": 6}, UsageError, "no layer 6. Its 6 layers are 0:6"),
        ({"layers": "4:7"}, UsageError, "no layer 6"),
        ({"layers": "9:"}, UsageError, "no layer 9"),
        ({"stage": "0:1000000"}, UsageError, "no layer 999999"),
        ({"stage": "0/7"}, UsageError, "Ask for 1 to 6 stages"),
        ({"stack": "blocks"}, UsageError, "Its stacks are 'language_model.model.layers', 'vision"),
        ({"stack": "layers"}, UsageError, "could be any of"),
        ({"names": "mlp"}, NotFoundError, "'*mlp*' finds 'language_model"),
        ({"names": ["*", "*.MLP.*"]}, NotFoundError, "matches '*.MLP.*'. The model has 'lang"),
        ({"names": "vision*", "layers": 1}, NotFoundError, "The tensors there are 'lang"),
    ],
)
def test_an_error_says_what_there_is(options, error, message):
    with pytest.raises(error, match=re.escape(message)):
        select(model(GEMMA.names), **options)


def test_a_range_never_skips_a_missing_layer():
    shard = model(plain([1, 2, 10, 11]))
    with pytest.raises(UsageError, match=r"no layer 3\. Its 4 layers are 1:3,10:12"):
        select(shard, layers="1:12")
    with pytest.raises(UsageError, match="no layer 0"):
        select(shard, layers="0:3")
    assert select(shard, layers="2:") == plain([2, 10, 11])


@pytest.mark.parametrize("names", [[], ["b", "a"]])
def test_a_model_with_no_layers(names):
    architecture = without_sizes(names)
    assert (architecture.stack, architecture.stacks, architecture.layers) == (None, [], [])
    assert select(architecture) == select(architecture, stage="0/1") == names
    for options in ({"layers": 0}, {"stage": "0/2"}, {"stage": "0:"}):
        with pytest.raises(UsageError, match="no numbered layers"):
            select(architecture, **options)


# A layer a file


def test_stages_fall_the_same_way_before_and_after_names_are_known():
    layer_sizes = {0: 9, 1: 3, 2: 3, 3: 3, 4: 9, 5: 0}
    selection = Selection.of(stage="1/3", stack="model.layers")
    assert without_sizes([], layer_sizes=layer_sizes).layers_for(selection) == [1, 2, 3]

    numbered = {name: number for number in (1, 2, 3) for name in LLAMA.layers([number])}
    known = without_sizes(
        [*numbered, *LLAMA.first, *LLAMA.last], numbered=numbered, layer_sizes=layer_sizes
    )
    assert (known.stack, known.layers) == ("model.layers", [*range(6)])
    assert set(known.select(selection)) == set(numbered)


def test_the_file_decides_the_layer():
    names = ["w", "embed.weight", "norm.weight", "visual.blocks.0.w"]
    architecture = without_sizes(names, numbered={"w": 1}, layer_sizes={0: 1, 1: 1})
    assert architecture.layer_of("w") == 1
    assert select(architecture, stage="1/2") == ["w", "embed.weight", "norm.weight"]
    assert select(architecture, layers=1, names=["w", "in.another.file"]) == ["w"]
    with pytest.raises(UsageError, match="a file for each layer"):
        select(architecture, layers=0, stack="visual")


# Properties

OUTSIDE = weights("embed_tokens wpe lm_head norm mystery visual.blocks.0 score mtp.0 shared")


@st.composite
def models(draw):
    numbers = draw(st.sets(st.integers(0, 30), min_size=1, max_size=8))
    inside = [f"h.{number}.{name}" for number in numbers for name in ("a", "experts.3.b")]
    outside = draw(st.lists(st.sampled_from([*OUTSIDE, "rope_freqs"]), unique=True))
    size = st.integers(0, 9) | st.integers(0, 1 << 40)
    sizes = {name: draw(size) for name in draw(st.permutations(inside + outside))}
    tied = draw(st.sampled_from([None, True, False]))
    return sizes, {"stack": "h", "tied": tied}, draw(st.integers(1, len(numbers)))


@given(models())
def test_stages_cover_every_tensor_and_split_the_layers(case):
    sizes, options, world = case
    architecture = model(sizes, **options)
    stages = [select(architecture, stage=(rank, world)) for rank in range(world)]
    assert set().union(*stages) == set(sizes)
    assert all(len(stage) == len(set(stage)) for stage in stages)
    inside = [[name for name in stage if name.startswith("h.")] for stage in stages]
    assert all(inside)
    assert list(itertools.chain(*inside)) == select(architecture, layers=":")
    assert stages == [select(architecture, stage=run) for run in architecture.stages(world)]


@given(models())
def test_no_other_cut_has_a_smaller_largest_stage(case):
    sizes, options, world = case
    architecture = model(sizes, **options)
    layers = architecture.layers

    def largest(runs):
        return max(sum(sizes[name] for name in select(architecture, stage=run)) for run in runs)

    best = min(
        largest(itertools.starmap(range, itertools.pairwise([layers[0], *cuts, layers[-1] + 1])))
        for cuts in itertools.combinations(layers[1:], world - 1)
    )
    assert largest(architecture.stages(world)) == best
    assert model(dict(sorted(sizes.items())), **options).stages(world) == architecture.stages(world)


def layer_in(name):
    return int(name.split(".")[1]) if name.startswith("h.") else None


@given(models(), st.data())
def test_layers_give_those_layers_and_nothing_else(case, data):
    sizes, options, _ = case
    architecture = model(sizes, **options)
    asked = data.draw(st.lists(st.sampled_from(architecture.layers), min_size=1))
    chosen = select(architecture, layers=asked)
    assert sorted(chosen) == sorted(name for name in sizes if layer_in(name) in asked)
    assert chosen == [name for name in select(architecture) if name in chosen]
    assert chosen == sorted(chosen, key=layer_in)


@given(st.integers(1, 12), st.integers(0, 14), st.integers(0, 14), st.integers(1, 4))
def test_a_range_means_what_it_does_in_python_or_is_refused(count, start, stop, step):
    architecture, wanted = model(plain(range(count))), range(start, stop, step)
    for form in (wanted, slice(start, stop, step), list(wanted), ",".join(map(str, wanted))):
        if wanted and wanted[-1] < count:
            assert select(architecture, layers=form) == plain(wanted)
        else:
            with pytest.raises(UsageError):
                select(architecture, layers=form)


@given(models(), st.data())
def test_stages_cut_anywhere_cover_every_tensor(case, data):
    sizes, options, _ = case
    architecture = model(sizes, **options)
    layers = architecture.layers
    edges = sorted({layers[0], layers[-1] + 1, *data.draw(st.sets(st.sampled_from(layers)))})
    covered = set()
    for run in itertools.starmap(range, itertools.pairwise(edges)):
        stage = select(architecture, stage=run)
        assert set(map(layer_in, stage)) - {None} == set(run) & set(layers)
        covered.update(stage)
    assert covered == set(sizes)


GLOBS = ["*", "h.*", "*.a", "*.experts.*", "h.?.*", "h.[12]*", "*.weight", "lm_head.weight"]


@given(models(), st.lists(st.sampled_from(GLOBS), min_size=1, max_size=3), st.data())
def test_names_narrow_any_selection_as_fnmatch_would(case, globs, data):
    sizes, options, world = case
    architecture = model(sizes, **options)
    stages = [{"stage": (rank, world)} for rank in range(world)]
    part = data.draw(st.sampled_from([{}, {"layers": architecture.layers[0]}, *stages]))
    matches = [set(fnmatch.filter(sizes, glob)) for glob in globs]
    wanted = [name for name in select(architecture, **part) if any(name in m for m in matches)]
    if wanted and all(matches):
        assert select(architecture, names=globs, **part) == wanted
    else:
        with pytest.raises(NotFoundError):
            select(architecture, names=globs, **part)


@given(st.integers(2, 200), st.data())
def test_equal_layers_are_shared_evenly(count, data):
    runs = model(plain(range(count))).stages(data.draw(st.integers(1, count)))
    assert max(map(len, runs)) - min(map(len, runs)) <= 1


def test_a_huge_embedding_does_not_skew_the_stages_between():
    sizes = dict.fromkeys(plain(range(14)), 1) | {"embed.weight": 100}
    assert [len(run) for run in model(sizes).stages(5)] == [1, 4, 4, 4, 1]


def test_150_000_names():
    names = sorted(stack("model.layers", 60, stack("experts", 2500, ["weight"])))
    architecture = model(names)
    assert len(select(architecture, stage="1/4")) == 37_500
    assert len(select(architecture, names=names)) == 150_000


@pytest.mark.parametrize("draft", ["layers.3.eh_proj.weight", "layers.3.nextn.eh_proj.weight"])
def test_a_stage_that_ends_before_a_drafting_layer_has_the_head(draft):
    architecture = model([*weights("embed_tokens norm lm_head"), *plain(range(4)), draft])
    output = weights("norm lm_head")
    assert select(architecture, stage=range(1, 2)) == plain([1])
    assert select(architecture, stage=range(1, 3)) == [*plain([1, 2]), *output]
    assert select(architecture, stage=range(3, 4)) == [*plain([3]), draft, *output]


@every_table
def test_outside_is_all_that_is_in_no_layer(table):
    architecture = model(table.names, tied=table.tied)
    outside = select(architecture, layers="outside")
    assert sorted([*outside, *table.layers(range(LAYERS))]) == sorted(table.names)
    selection = Selection.of(layers="1, Outside")
    assert Selection.of(layers=selection.layers) == selection == Selection.of(layers=[1, "outside"])
    assert sorted(architecture.select(selection)) == sorted([*outside, *table.layers([1])])
