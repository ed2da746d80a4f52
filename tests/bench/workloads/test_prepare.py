import json

import pytest
import torch

from accum_bench.data.rows import Row
from accum_bench.errors import InputError
from accum_bench.suites.suite import load_suite
from accum_bench.workloads import huggingface
from accum_bench.workloads.prepare import prepare_workloads
from tests.support.pretrained import save_tokenizer, tiny_config, tiny_model


@pytest.fixture
def prepare(tmp_path):
    data = tmp_path / "rows.jsonl"
    data.write_text(json.dumps({"prompt": "say a b", "completion": "a b " * 50}))

    def run(**options):
        options = {name: [str(value)] for name, value in options.items()} | {"data": [str(data)]}
        return prepare_workloads(load_suite("default", options), tmp_path, print)[0]

    return run


def test_a_folder_brings_its_weights_and_its_tokenizer(tmp_path, prepare):
    folder, model = tmp_path / "my model", tiny_model("llama")
    model.save_pretrained(folder)
    save_tokenizer(folder)
    prepared = prepare(model=folder)
    assert prepared.workload.name == "my model on rows.jsonl"
    assert prepared.workload.pretrained
    assert prepared.workload.parameters == model.num_parameters()
    assert prepared.recipe.rows[0] == Row([0, *[2, 3] * 50][:64], 3)  # it has 64 positions
    assert torch.equal(huggingface.load_model(str(folder)).lm_head.weight, model.lm_head.weight)


def test_a_config_gets_random_weights_no_dropout_and_the_builtin_tokenizer(tmp_path, prepare):
    tiny_config("gpt2", vocab_size=50).save_pretrained(tmp_path)
    prepared = prepare(model=tmp_path / "config.json")
    assert not prepared.workload.pretrained
    assert max(prepared.recipe.rows[0].ids) < 50
    model, ids = huggingface.load_model(prepared.recipe.model).train(), torch.ones(1, 9).long()
    assert torch.equal(model(ids).logits, model(ids).logits)


def test_a_tokenizer_sets_the_builtin_models_vocabulary(tmp_path, prepare):
    save_tokenizer(tmp_path / "tokenizer", size=77)
    assert prepare(tokenizer=tmp_path / "tokenizer").recipe.model.vocabulary == 77


def test_what_cannot_be_used_is_named(tmp_path, prepare):
    tiny_config("llama").save_pretrained(tmp_path / "bare")
    pytest.importorskip("transformers").T5Config().save_pretrained(tmp_path / "t5")
    save_tokenizer(tmp_path / "large", size=999)
    for options, message in [
        ({"model": tmp_path / "bare"}, "holds no weights"),
        ({"model": tmp_path / "t5/config.json:causal-lm"}, "has no causal-lm for t5"),
        ({"model": "missing/config.json"}, "no file or folder"),
        ({"model": "nobody/nothing"}, "cannot load nobody/nothing"),
        ({"model": tmp_path / "bare/config.json", "tokenizer": tmp_path / "large"}, "999 ids"),
        ({"max_length": 2}, "fills --max-length 2"),
    ]:
        with pytest.raises(InputError, match=message):
            prepare(**options)


def test_labels_that_the_built_in_model_ignores_get_a_way_forward(suite, tmp_path):
    (tmp_path / "a.csv").write_text("Text,Label\n" + "a b,x\nb c d,y\n")
    said = []
    options = {"data": str(tmp_path / "a.csv")}
    prepare_workloads(load_suite(str(suite), options), tmp_path, said.append)
    assert any("--model bert:sequence-classification" in line for line in said)
