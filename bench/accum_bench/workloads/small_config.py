"""Turns any config into the settings of a small model of the same kind."""

import math
import re
from typing import Any, NamedTuple

import transformers

from accum_bench.data.heads import CAUSAL_LM


class Sizes(NamedTuple):
    layers: int
    vocabulary: int
    width: int
    mlp_width: int
    heads: int
    positions: int


_LAYERS = re.compile(r"(num|n)_(hidden_|decoder_|encoder_)?layers?|(en|de)coder_layers")
_VOCABULARY = r"(?!type_).*vocab_size.*"
_HEADS = r"(n|num)_(.*_)?heads?|.*_attention_heads"
_MLP_WIDTH = r".*(intermediate|ffn|ff|inner|mlp).*_(size|dim)(_mlp)?|d_ff|n_inner|d_inner|dff"
_WIDTH = r".*(hidden|embed|embedding|proj)_(size|dim)|d_model|n_embd|dim|emb_dim|hidden_dim"
_OFTEN_UNSET = ("head_dim", "num_key_value_heads", "num_experts_per_tok")
_MARKS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 0}
_RANDOM = re.compile(r"drop|jitter|noise")
_UNWANTED = re.compile(
    r"_.*|(torch_)?dtype|id2label|label2id|problem_type|architectures|transformers_version"
    r"|quantization_config|auto_map|task_specific_params"
)


def small_settings(
    model_type: str, given: dict[str, Any], head: str, sizes: Sizes
) -> dict[str, Any]:
    """What to pass to AutoConfig.for_model: `given` made small, less what is the default."""
    default = transformers.AutoConfig.for_model(model_type).to_dict()
    small = _shrunk(default | given, sizes)
    settings = {
        name: value
        for name, value in small.items()
        if name != "model_type" and (name not in default or value != default[name])
    }
    if head == CAUSAL_LM and default.get("is_decoder") is False and _is_encoder(model_type):
        settings["is_decoder"] = True
    return settings


def _is_encoder(model_type: str) -> bool:
    return model_type in transformers.models.auto.modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES


def _shrunk(config: dict[str, Any], sizes: Sizes) -> dict[str, Any]:
    depths = [value for name, value in config.items() if _LAYERS.fullmatch(name)]
    small = {
        name: _value(name, value, depths, sizes)
        for name, value in config.items()
        if not _UNWANTED.fullmatch(name)
    }
    if isinstance(config.get("patch_size"), int) and "depths" not in config:
        small["patch_size"] = 16
    if isinstance(config.get("image_size"), int):
        small["image_size"] = 64
    if isinstance(config.get("window_size"), int) and "depths" in config:
        small["window_size"] = 2
    if config.get("is_encoder_decoder"):
        small["decoder_start_token_id"] = 0
    if "qk_rope_head_dim" in config and "head_dim" in config:
        small["head_dim"] = small["qk_rope_head_dim"]
    return small


def _value(name: str, value: Any, depths: list[Any], sizes: Sizes) -> Any:
    if name in _MARKS:
        return _MARKS[name]
    if name in ("output_router_logits", "use_cache"):  # the first turns the balance loss on
        return name == "output_router_logits"
    if name in _OFTEN_UNSET and value is None:
        return _size_of(name, sizes)
    if isinstance(value, dict):
        return _shrunk(value, sizes) if name.endswith("config") else value
    if isinstance(value, float):
        return 0.0 if _RANDOM.search(name) else value
    if isinstance(value, list | tuple):
        each = dict.fromkeys(("hidden_sizes", "embed_dims"), sizes.width)
        if size := (each | {"depths": 1, "num_heads": sizes.heads}).get(name):
            return [size] * len(value)
        if len(value) in depths and len(value) > 2:  # one for each layer: keep two kinds
            other = next((each for each in value if each != value[0]), value[0])
            return ([value[0], other] * len(value))[: min(sizes.layers, len(value))]
        return list(value)
    if type(value) is not int or value <= 0:
        return value
    if name.endswith(("token_id", "token_index")):
        return min(value, 3)
    size = _size_of(name, sizes) or value
    if re.fullmatch(_VOCABULARY, name) or value >= size:
        return size
    return math.gcd(size, value) if re.fullmatch(_HEADS, name) else value  # heads divide the width


def _size_of(name: str, sizes: Sizes) -> int | None:
    """The first pattern that matches a whole number's name gives its new value."""
    head_width = sizes.width // sizes.heads
    patterns = {
        _LAYERS.pattern: sizes.layers,
        _VOCABULARY: sizes.vocabulary,
        r"(qk_rope|qk_nope)_head_dim|rotary_dim": head_width // 2,
        r".*head_(dim|size)|d_kv|d_head|kv_channels|.*lora_rank": head_width,
        _HEADS: sizes.heads,
        r"num_experts_per_tok(en)?|.*top_?k(_experts)?|num_selected_experts": 2,
        r"(n|num)_(expert_)?groups?|topk_group|first_k_dense_replace": 1,
        r"(moe_)?(n|num)_(local_|routed_)?experts": 4,
        _MLP_WIDTH: sizes.mlp_width,
        _WIDTH: sizes.width,
        r"max_(position_embeddings|seq_len)|n_positions|n_ctx": sizes.positions,
        r".*(chunk_size|d_state|state_size)": 8,
    }
    return next((size for pattern, size in patterns.items() if re.fullmatch(pattern, name)), None)
