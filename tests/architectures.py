"""Tiny models' tensor names, as transformers saves them, and what each stage must get.

Every model has six layers in its main stack. `config` builds the same model in transformers.
"""

from dataclasses import dataclass, field

LAYERS = 6


@dataclass(frozen=True)
class Table:
    model_class: str
    config: dict
    tied: bool | None
    """`tie_word_embeddings` as a published config.json gives it: None where it is left out."""
    stack: str
    layer: list[str]
    """The names in each layer, after its number."""
    first: list[str]
    """What the first stage gets beside its layers."""
    last: list[str]
    """What the last stage gets beside its layers."""
    every: list[str] = field(default_factory=list)

    @property
    def names(self):
        return sorted(self.stage(range(LAYERS)))

    def layers(self, numbers):
        own = [f"{self.stack}.{number}.{name}" for number in numbers for name in self.layer]
        return {*own, *(self.every if 0 in numbers else ())}

    def stage(self, numbers):
        first = self.first if 0 in numbers else ()
        last = self.last if LAYERS - 1 in numbers else ()
        return {*first, *self.every, *self.layers(numbers), *last}


def weights(modules, prefix=""):
    return [f"{prefix}{module}.weight" for module in modules.split()]


def biased(modules, prefix=""):
    return [f"{prefix}{module}.{leaf}" for module in modules.split() for leaf in ("weight", "bias")]


def stack(prefix, count, names):
    return [f"{prefix}.{number}.{name}" for number in range(count) for name in names]


_SMALL = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
_LLAMA = _SMALL | {"vocab_size": 32, "num_hidden_layers": LAYERS, "num_key_value_heads": 1}
_BART = {
    "vocab_size": 32,
    "d_model": 8,
    "max_position_embeddings": 16,
    "encoder_layers": 2,
    "decoder_layers": LAYERS,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 16,
    "decoder_ffn_dim": 16,
}

_ATTENTION = [
    *weights("q_proj k_proj v_proj o_proj", "self_attn."),
    *weights("input_layernorm post_attention_layernorm"),
]
_LLAMA_LAYER = [*_ATTENTION, *weights("gate_proj up_proj down_proj", "mlp.")]
_T5_BIAS = "block.0.layer.0.SelfAttention.relative_attention_bias.weight"
_T5_ATTENTION = [*weights("q k v o", "layer.0.SelfAttention."), "layer.0.layer_norm.weight"]
_PROJECTIONS = "q_proj k_proj v_proj out_proj"
_BART_ENCODER_LAYER = [
    *biased(_PROJECTIONS, "self_attn."),
    *biased("self_attn_layer_norm fc1 fc2 final_layer_norm"),
]
_BART_LAYER = [
    *_BART_ENCODER_LAYER,
    *biased(_PROJECTIONS, "encoder_attn."),
    *biased("encoder_attn_layer_norm"),
]
_BART_FIRST = [
    *weights("shared encoder.embed_positions decoder.embed_positions", "model."),
    *biased("encoder.layernorm_embedding decoder.layernorm_embedding", "model."),
    *stack("model.encoder.layers", 2, _BART_ENCODER_LAYER),
]

ARCHITECTURES = {
    "llama": Table(
        "LlamaForCausalLM",
        _LLAMA | {"tie_word_embeddings": False},
        tied=False,
        stack="model.layers",
        layer=_LLAMA_LAYER,
        first=["model.embed_tokens.weight"],
        last=["model.norm.weight", "lm_head.weight"],
    ),
    "llama-tied": Table(
        "LlamaForCausalLM",
        _LLAMA | {"tie_word_embeddings": True},
        tied=True,
        stack="model.layers",
        layer=_LLAMA_LAYER,
        first=["model.embed_tokens.weight"],
        last=["model.norm.weight", "model.embed_tokens.weight"],
    ),
    "gpt2": Table(
        "GPT2LMHeadModel",
        {"vocab_size": 32, "n_embd": 8, "n_layer": LAYERS, "n_head": 2, "n_positions": 16},
        tied=None,
        stack="transformer.h",
        layer=biased("ln_1 attn.c_attn attn.c_proj ln_2 mlp.c_fc mlp.c_proj"),
        first=["transformer.wte.weight", "transformer.wpe.weight"],
        last=["transformer.ln_f.weight", "transformer.ln_f.bias", "transformer.wte.weight"],
    ),
    "mixtral": Table(
        "MixtralForCausalLM",
        _LLAMA | {"num_local_experts": 8},
        tied=False,
        stack="model.layers",
        layer=[
            *_ATTENTION,
            "block_sparse_moe.gate.weight",
            *stack("block_sparse_moe.experts", 8, weights("w1 w2 w3")),
        ],
        first=["model.embed_tokens.weight"],
        last=["model.norm.weight", "lm_head.weight"],
    ),
    "gemma3": Table(
        "Gemma3ForConditionalGeneration",
        {
            "text_config": _LLAMA | {"head_dim": 4},
            "vision_config": _SMALL
            | {"num_hidden_layers": 2, "image_size": 8, "patch_size": 4, "vision_use_head": False},
            "mm_tokens_per_image": 4,
        },
        tied=None,
        stack="language_model.model.layers",
        layer=[
            *_LLAMA_LAYER,
            *weights("self_attn.q_norm self_attn.k_norm"),
            *weights("pre_feedforward_layernorm post_feedforward_layernorm"),
        ],
        first=[
            "language_model.model.embed_tokens.weight",
            "multi_modal_projector.mm_input_projection_weight",
            "multi_modal_projector.mm_soft_emb_norm.weight",
            "vision_tower.embeddings.position_embedding.weight",
            *biased("embeddings.patch_embedding post_layernorm", "vision_tower."),
            *stack(
                "vision_tower.encoder.layers",
                2,
                biased(_PROJECTIONS, "self_attn.")
                + biased("layer_norm1 layer_norm2 mlp.fc1 mlp.fc2"),
            ),
        ],
        last=["language_model.model.norm.weight", "language_model.model.embed_tokens.weight"],
    ),
    "t5": Table(
        "T5ForConditionalGeneration",
        {
            "vocab_size": 32,
            "d_model": 8,
            "d_kv": 4,
            "d_ff": 16,
            "num_heads": 2,
            "num_layers": LAYERS,
            "num_decoder_layers": LAYERS,
        },
        tied=None,
        stack="decoder.block",
        layer=[
            *_T5_ATTENTION,
            *weights("q k v o", "layer.1.EncDecAttention."),
            "layer.1.layer_norm.weight",
            *weights("DenseReluDense.wi DenseReluDense.wo layer_norm", "layer.2."),
        ],
        first=[
            "shared.weight",
            f"encoder.{_T5_BIAS}",
            *stack(
                "encoder.block",
                LAYERS,
                _T5_ATTENTION
                + weights("DenseReluDense.wi DenseReluDense.wo layer_norm", "layer.1."),
            ),
            "encoder.final_layer_norm.weight",
        ],
        last=["decoder.final_layer_norm.weight", "shared.weight"],
        every=[f"decoder.{_T5_BIAS}"],
    ),
    "bart": Table(
        "BartForConditionalGeneration",
        _BART,
        tied=None,
        stack="model.decoder.layers",
        layer=_BART_LAYER,
        first=_BART_FIRST,
        last=["final_logits_bias", "model.shared.weight"],
    ),
    "bart-classifier": Table(
        "BartForSequenceClassification",
        _BART,
        tied=None,
        stack="model.decoder.layers",
        layer=_BART_LAYER,
        first=_BART_FIRST,
        last=biased("dense out_proj", "classification_head."),
    ),
}


def save(table, folder, **options):
    """Save the model with random weights. `options` go to `save_pretrained`."""
    import transformers

    model_class = getattr(transformers, table.model_class)
    model_class(model_class.config_class(**table.config)).save_pretrained(folder, **options)
    return folder
