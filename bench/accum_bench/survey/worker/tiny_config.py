"""Turns any config into the settings of a tiny model of the same kind."""

import re
from typing import Any

import transformers

from accum_bench.frameworks.harness import CLASSES, WORDS

_LAYERS = re.compile(r"(num|n)_(hidden_|decoder_|encoder_)?layers?|(en|de)coder_layers")
# The first pattern that matches a whole number's name gives its new value.
_SIZES: list[tuple[str, int]] = [
    (_LAYERS.pattern, 2),
    (r".*vocab_size.*", WORDS),
    (r"(qk_rope|qk_nope)_head_dim|rotary_dim", 8),
    (r".*head_(dim|size)|d_kv|d_head|kv_channels|.*lora_rank", 16),
    (r"(n|num)_(.*_)?heads?|.*_attention_heads", 2),
    (r"num_experts_per_tok(en)?|.*top_?k(_experts)?|num_selected_experts", 2),
    (r"(n|num)_(expert_)?groups?|topk_group|first_k_dense_replace", 1),
    (r"(moe_)?(n|num)_(local_|routed_)?experts", 4),
    (r".*(intermediate|ffn|ff|inner|mlp).*_(size|dim)(_mlp)?|d_ff|n_inner|d_inner|dff", 48),
    (r".*(hidden|embed|embedding|proj)_(size|dim)|d_model|n_embd|dim|emb_dim|hidden_dim", 32),
    (r"max_(position_embeddings|seq_len)|n_positions|n_ctx", 64),
    (r".*(chunk_size|d_state|state_size)", 8),
]
_LISTS = {"depths": 1, "hidden_sizes": 32, "embed_dims": 32, "num_heads": 2}
_OFTEN_UNSET = {"head_dim": 16, "num_key_value_heads": 2, "num_experts_per_tok": 2}
_MARKS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 0}
_RANDOM = re.compile(r"drop|jitter|noise")
_UNWANTED = re.compile(
    r"_.*|(torch_)?dtype|id2label|label2id|problem_type|architectures|transformers_version"
    r"|quantization_config|auto_map|task_specific_params"
)


def tiny_settings(model_type: str, given: dict[str, Any], head: str) -> dict[str, Any]:
    """What to pass to AutoConfig.for_model: `given` made tiny, less what is the default."""
    default = transformers.AutoConfig.for_model(model_type).to_dict()
    tiny = _shrunk(default | given)
    settings = {
        name: value
        for name, value in tiny.items()
        if name != "model_type" and (name not in default or value != default[name])
    }
    if "classification" in head:
        settings["num_labels"] = CLASSES
    if head == "causal-lm" and default.get("is_decoder") is False and _is_encoder(model_type):
        settings["is_decoder"] = True
    return settings


def _is_encoder(model_type: str) -> bool:
    return model_type in transformers.models.auto.modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES


def _shrunk(config: dict[str, Any]) -> dict[str, Any]:
    depths = [value for name, value in config.items() if _LAYERS.fullmatch(name)]
    tiny = {
        name: _value(name, value, depths)
        for name, value in config.items()
        if not _UNWANTED.fullmatch(name)
    }
    if isinstance(config.get("patch_size"), int) and "depths" not in config:
        tiny["patch_size"] = 16
    if isinstance(config.get("image_size"), int):
        tiny["image_size"] = 64
    if isinstance(config.get("window_size"), int) and "depths" in config:
        tiny["window_size"] = 2
    if config.get("is_encoder_decoder"):
        tiny["decoder_start_token_id"] = 0
    if "qk_rope_head_dim" in config and "head_dim" in config:
        tiny["head_dim"] = tiny["qk_rope_head_dim"]
    return tiny


def _value(name: str, value: Any, depths: list[Any]) -> Any:
    if name in _MARKS:
        return _MARKS[name]
    if name in ("output_router_logits", "use_cache"):  # the first turns the balance loss on
        return name == "output_router_logits"
    if name in _OFTEN_UNSET and value is None:
        return _OFTEN_UNSET[name]
    if isinstance(value, dict):
        return _shrunk(value) if name.endswith("config") else value
    if isinstance(value, float):
        return 0.0 if _RANDOM.search(name) else value
    if isinstance(value, list | tuple):
        if name in _LISTS:
            return [_LISTS[name]] * len(value)
        if len(value) in depths and len(value) > 2:  # one for each layer: keep two kinds
            return [value[0], next((each for each in value if each != value[0]), value[0])]
        return list(value)
    if type(value) is not int or value <= 0:
        return value
    if name.endswith(("token_id", "token_index")):
        return min(value, 3)
    size = next((size for pattern, size in _SIZES if re.fullmatch(pattern, name)), value)
    return size if size == WORDS and name != "type_vocab_size" else min(size, value)
