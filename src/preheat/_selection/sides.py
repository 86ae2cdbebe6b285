"""Which stages of a pipeline need the tensors that lie outside the main stack.

Only names that are known for certain are placed. The rest go to both ends, which may cost bytes
but leaves neither end short of a weight.
"""

import enum
import functools
import re
from typing import NamedTuple

from preheat._selection.stacks import Grouping, Stack, members


class Side(enum.IntEnum):
    """In the order in which a load hands them out; the layers come before the last."""

    EVERY = 0
    INPUT = 1
    BOTH = 2
    OUTPUT = 3


Sides = dict[str, Side]
"""By tensor name, sorted by side."""


def _any(words: str) -> re.Pattern[str]:
    return re.compile("|".join(words.split()))


# The parts of a model, in the order in which they run. Each pattern is one word of a name.
_PARTS = (
    _any(
        "(vision|visual|audio|speech|image|video)_(tower|model|encoder|backbone|embed_tokens) "
        "visual vision vpm apm v a"
    ),
    _any(
        "(multi_modal|mm|vision|visual|audio|image)_(projector|projection) mm mlp1 connector "
        "resampler qformer vision_language_adapter embed_(vision|audio) image_newline"
    ),
    _any("(text_)?encoder enc transformer_blocks double_blocks down_blocks input_blocks"),
    _any("mid_block middle_block"),
    _any(
        "(text_)?decoder dec language_model text_model llm single_(transformer_)?blocks "
        "up_blocks output_blocks"
    ),
    _any("mtp(_.+)? nextn medusa_head"),
)
_PROJECTOR, _ENCODER, _DECODER = 1, 2, 4

_TOKENS = _any(
    "embed_tokens wte word_embeddings? tok_embeddings token_embd token_embedding tokens_embed "
    "embed_in embeddings? embed embd emb shared"
)
_HEAD = _any("lm_head output embed_out output_layer output_projection unembed head proj_out")
_HEAD_PART = _any("lm_head lm_predictions predictions final_logits_bias vocab_projector")
_CLASSIFIER = _any("(pre_)?classifier classification_head score qa_outputs pooler cls")
_TIMESTEP = _any(
    r"(t|time|timestep|sigma)_(\w+_)?(emb|embed|embedder|embedding|proj|projection|mlp|block) "
    r"(time|vector|guidance)_in \w*adaln_single condition_embedder"
)
_WORDS = (
    (
        Side.EVERY,
        _any(
            "rope_freqs rope_factors_(long|short) rope rotary(_pos)?_emb(_local)? freqs_cis "
            "relative_attention_bias rel_embeddings"
        ),
    ),
    (Side.EVERY, _TIMESTEP),
    (Side.INPUT, _TOKENS),
    (
        Side.INPUT,
        _any(
            "wpe embed_positions pos(ition)?_(embd|embed|embeddings?) token_types cls_token "
            "layernorm_embedding word_embeddings_layernorm project_in patch_embed(ding)? "
            "(x|context)_embedder (img|txt)_in conv_in ln_pre pre_layrnorm"
        ),
    ),
    (Side.OUTPUT, _HEAD),
    (Side.OUTPUT, _HEAD_PART),
    (Side.OUTPUT, _CLASSIFIER),
    (
        Side.OUTPUT,
        _any(
            "norm norm_f ln_f ln_out ln_post final_(layer_?)?norm (output|post_layer)_?norm "
            "(conv_)?norm_out conv_out project_out final_layer"
        ),
    ),
)
_MATRIX = re.compile("weight|scale|biases|zero")  # with what quantisation adds to it
# Kept in one layer, or a few, and used by the others.
_SHARED = ("relative_attention_bias", "attn_rel_b", ".shared_transformer.")
# Marks a layer that drafts further tokens. DeepSeek-V3 and GLM number it after their own layers.
_DRAFTING = ".eh_proj."


class _Word(NamedTuple):
    """What a word in a tensor's name says about its place in the model."""

    part: int | None
    side: Side | None


def find_sides(grouping: Grouping, main: str, tied: bool | None) -> Sides:
    """The side of every tensor outside the stack `main`."""
    own = _parts(_words(main)) or [_DECODER]
    paths = {name: _words(name) for name in grouping.loose}
    sides = {name: _side(words, own) for name, words in paths.items()}
    for prefix, stack in grouping.stacks.items():
        if prefix != main:
            sides.update(dict.fromkeys(members(stack), _side(_words(prefix), own)))
    known = {word for name in sides for word in _words(name)}
    if "embed_tokens" not in known and any(map(_TIMESTEP.fullmatch, known)):
        # In a diffusion model, what is not known to run at one end may condition every block.
        sides = {name: Side.EVERY if side is Side.BOTH else side for name, side in sides.items()}
    for name in _tied(paths, sides, grouping, own, tied):
        sides[name] = Side.BOTH
    for name in paths:
        # DeBERTa norms its relative embeddings with the LayerNorm beside them.
        module, found, _ = name.partition(".LayerNorm.")
        if found and sides.get(f"{module}.rel_embeddings.weight") is Side.EVERY:
            sides[name] = Side.EVERY
    return dict(sorted(sides.items(), key=lambda item: item[1]))


def find_shared(stack: Stack) -> list[str]:
    """The tensors inside a stack that layers other than their own use."""
    shared = []
    texts = ["\0".join(layer) for layer in stack.values()]
    for mark in _SHARED:
        holders = [layer for layer, text in zip(stack.values(), texts, strict=True) if mark in text]
        if len(holders) < len(stack):  # In UMT5 each layer has a bias of its own.
            shared += [name for layer in holders for name in layer if mark in name]
    return shared


def find_draft_layers(stack: Stack) -> set[int]:
    """The layers at a stack's end that only draft further tokens: the output needs none."""
    found = set()
    for number in reversed(stack):
        if not any(_DRAFTING in name for name in stack[number]):
            break
        found.add(number)
    return found


def with_sides(inside: list[str], sides: Sides, wanted: set[Side]) -> list[str]:
    """`inside`, between the tensors of the sides that are wanted."""
    # Without the input side, what both ends need is there for the output's sake.
    last = Side.OUTPUT if Side.INPUT in wanted else Side.BOTH
    before = [name for name, side in sides.items() if side in wanted and side < last]
    after = [name for name, side in sides.items() if side in wanted and side >= last]
    return before + inside + after


def _side(words: list[str], own: list[int]) -> Side:
    for part, main in zip(_parts(words), own, strict=False):
        if part != main:
            return Side.INPUT if part < main else Side.OUTPUT
    # The outermost word decides: `embeddings.norm` is input, and `lm_head.embedding` output.
    return next((side for word in words if (side := _word(word).side) is not None), Side.BOTH)


def _tied(
    paths: dict[str, list[str]], sides: Sides, grouping: Grouping, own: list[int], tied: bool | None
) -> list[str]:
    """The token embedding, under whichever name it was saved, if both ends need it."""
    text = {
        name: words
        for name, words in paths.items()
        if min(_parts(words), default=_DECODER) > _PROJECTOR
    }
    matrices = {
        name: words[:-1] for name, words in text.items() if words[1:] and _MATRIX.search(words[-1])
    }
    tokens = [name for name, module in matrices.items() if _TOKENS.fullmatch(module[-1])]
    if not tokens:  # Of two tied names, a file may keep the head's.
        heads = [name for name, module in matrices.items() if module[-1] == "lm_head"]
        return [] if tied is False else heads
    if own[-1] < _DECODER and any(_parts(_words(key)) > own for key in grouping.stacks):
        return tokens  # What reads the tokens runs after the main stack, in the last stage.

    outputs = {word for name in text if sides[name] is Side.OUTPUT for word in text[name]}
    if not any(map(_HEAD_PART.fullmatch, outputs)) and any(map(_CLASSIFIER.fullmatch, outputs)):
        return []
    if tied is None:
        tied = not any(
            sides[name] is Side.OUTPUT and _is_head(module) for name, module in matrices.items()
        )
    if not tied:
        return []
    return [name for name in tokens if _ENCODER not in _parts(text[name])] or tokens


def _is_head(module: list[str]) -> bool:
    """Whether this is the matrix that gives the logits, and not a part before it."""
    if module[-1] in ("decoder", "linear") and module[1:]:
        return bool(_HEAD_PART.fullmatch(module[-2]))
    return bool(_HEAD.fullmatch(module[-1]))


def _words(name: str) -> list[str]:
    return name.replace("/", ".").split(".")


def _parts(words: list[str]) -> list[int]:
    return [part for word in words if (part := _word(word).part) is not None]


@functools.lru_cache(maxsize=4096)  # A model's names are made of a few hundred words.
def _word(word: str) -> _Word:
    return _Word(
        next((part for part, pattern in enumerate(_PARTS) if pattern.fullmatch(word)), None),
        next((side for side, pattern in _WORDS if pattern.fullmatch(word)), None),
    )
