"""Tiny transformers models, built from configs with no download."""

import pytest


def tiny_config(model_type, **settings):
    transformers = pytest.importorskip("transformers")
    shape = {
        "vocab_size": 300,
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 8,
        "max_position_embeddings": 64,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    return transformers.AutoConfig.for_model(model_type, **shape | settings)


def tiny_model(model_type, **settings):
    config = tiny_config(model_type, use_cache=False, **settings)
    auto = pytest.importorskip("transformers").AutoModelForCausalLM
    return auto.from_config(config, experts_implementation="eager").eval()


def save_tokenizer(folder, size=4):
    tokenizers = pytest.importorskip("tokenizers")
    words = ["?", "end", "a", "b", *map(str, range(size - 4))]
    inner = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "?")
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    wrapper = pytest.importorskip("transformers").PreTrainedTokenizerFast
    wrapper(tokenizer_object=inner, eos_token="end").save_pretrained(folder)
