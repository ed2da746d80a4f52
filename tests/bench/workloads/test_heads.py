import json
from functools import partial

import pytest
import torch

from accum_bench.errors import InputError
from accum_bench.run.worker.strategies import ConfiguredStrategy
from accum_bench.suites.suite import load_suite
from accum_bench.workloads.head_names import objective_lines
from accum_bench.workloads.prepare import prepare_workloads
from accum_bench.workloads.runtime.kinds import work_of
from accum_impls import Objective
from accum_impls.bench_api import distance, float64_copy, gradient_left_by, oracle_of
from tests.support.pretrained import save_tokenizer, tiny_config

transformers = pytest.importorskip("transformers")

CPU = torch.device("cpu")
SMALL = {"vocabulary": 300, "width": 16, "mlp_width": 16, "layers": 1, "heads": 2}
SIZES = [1, 9, 2, 14, 5, 3]
ROWS = {
    "sequence-classification": [{"text": "a b " * n, "label": "xyz"[n % 3]} for n in SIZES],
    "token-classification": [{"tokens": ["ab", "c"] * n, "tags": [0, n % 3] * n} for n in SIZES],
    "masked-lm": [{"text": "a b " * n} for n in SIZES],
    "seq2seq-lm": [{"source": "a " * n, "target": "b " * (15 - n)} for n in SIZES],
}


@pytest.fixture
def prepare(tmp_path):
    def run(model, rows=None, **options):
        if rows:
            (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
            options["data"] = str(tmp_path / "rows.jsonl")
        options |= {"model": str(model), "builtin_model": SMALL, "batch": 6, "steps": 1}
        return prepare_workloads(load_suite("default", options), tmp_path, print)[0]

    return run


def errors_of(recipe, *strategies):
    """Of three micro-batches in float64, against the model's own loss on the whole batch."""
    work = work_of(type(recipe).model_validate_json(recipe.model_dump_json()))
    twin, rows = float64_copy(work.build_model()), work.rows(6, 0)
    oracle = oracle_of(twin, [work.mean_loss(rows, CPU, "fp64")])
    assert work.split_and_whole(rows, twin, CPU)[0] == pytest.approx(oracle.loss, rel=1e-11)
    for name in strategies:
        configured = ConfiguredStrategy(name, 2, work)
        step = partial(configured.accumulate, twin, configured.load(rows), "fp64")
        yield distance(gradient_left_by(step, twin, "fp64"), oracle.gradient).relative


@pytest.mark.parametrize(
    "model",
    [
        *(f"{each}:sequence-classification" for each in ("bert", "gpt2", "bart", "xlnet")),
        "distilbert:token-classification",
        "roberta:masked-lm",
        "t5:seq2seq-lm",
        "mbart:seq2seq-lm",
    ],
)
def test_each_head_is_counted_right(prepare, model):
    head = model.partition(":")[2]
    prepared = prepare(model, ROWS[head])
    assert (prepared.workload.head, prepared.workload.loss) == (head, "sums")
    exact, fused, naive = errors_of(prepared.recipe, "token_normalized", "fused", "naive")
    assert max(exact, fused) < 1e-12
    # A classifier counts rows, and these micro-batches have two each.
    assert naive < 1e-12 if head == "sequence-classification" else naive > 1e-3

    work, names = work_of(prepared.recipe), {"Objective": Objective}
    exec("\n".join(objective_lines(head)), names)
    piece = work.piece(batch := work.collate(work.rows(6, 0)))
    assert names["objective"].count(batch) == sum(piece.targets_by_row)
    assert (piece.targets_by_row, piece.tokens) == (
        prepared.workload.targets,
        sum(prepared.workload.lengths),
    )


@pytest.mark.parametrize("labels", [[0.5, 2, 3.5], [["a"], ["a", "b"], ["c"]]])
def test_numbers_and_several_classes_count_rows_too(prepare, labels):
    rows = [{"text": "a " * n, "label": labels[n % 3]} for n in SIZES]
    exact, undivided = errors_of(prepare("bert", rows).recipe, "token_normalized", "undivided")
    assert (exact < 1e-12, undivided) == (True, pytest.approx(2))


def test_the_builtin_text_serves_a_classifier(prepare):
    prepared = prepare("distilbert")
    assert prepared.workload.name.startswith("distilbert:token-classification on Python")
    assert "made-up labels" in prepared.workload.data
    assert {each for row in prepared.recipe.rows for each in row.labels} == {-100, 0, 1, 2}


def test_a_saved_classifier_keeps_its_head_unless_the_classes_differ(tmp_path, prepare):
    config = tiny_config("roberta", id2label=dict(enumerate("ZYX")))
    saved = transformers.AutoModelForSequenceClassification.from_config(config)
    saved.save_pretrained(folder := tmp_path / "saved")
    save_tokenizer(folder)
    recipe = prepare(folder, [{"text": "a " * 99, "label": "x"}]).recipe
    assert recipe.rows[0][:2] == ([2] * 63, [2])  # its positions start after the padding's
    model = work_of(recipe).build_model()
    assert torch.equal(model.classifier.out_proj.weight, saved.classifier.out_proj.weight)

    work = work_of(prepare(folder, [{"text": "a", "label": n} for n in range(5)]).recipe)
    first, second = (work.build_model().classifier for _ in range(2))
    assert len(first.out_proj.weight) == 5
    assert torch.equal(first.out_proj.weight, second.out_proj.weight)
    assert torch.equal(first.dense.weight, saved.classifier.dense.weight)


def test_a_words_tag_goes_to_its_first_token(tmp_path, prepare):
    save_tokenizer(tmp_path / "tokenizer")
    rows = [{"tokens": ["a-b", "", "b"], "ner_tags": [1, 2, 0]}]
    recipe = prepare(
        "bert:token-classification", rows, tokenizer=str(tmp_path / "tokenizer")
    ).recipe
    assert recipe.rows[0][:3] == ([2, 0, 3, 3], [1, -100, -100, 0], 2)


@pytest.mark.parametrize(
    ("config", "head"),
    [
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "masked-lm"),
        ({"model_type": "bert", "is_decoder": True}, "causal-lm"),
        ({"model_type": "bert", "problem_type": "regression"}, "sequence-classification"),
        ({"model_type": "bart", "architectures": ["BartModel"]}, "seq2seq-lm"),
        ({"model_type": "llama"}, "causal-lm"),
    ],
)
def test_the_head_is_found_from_the_config(tmp_path, config, head):
    from accum_bench.workloads.heads import model_named

    (tmp_path / "a:b.json").write_text(json.dumps(config))
    assert model_named(str(tmp_path / "a:b.json"), for_weights=True).head == head


def test_a_head_that_cannot_be_had_is_named(tmp_path, prepare):
    for name in ("BertModel", "BertForQuestionAnswering"):
        config = {"model_type": "bert", "architectures": [name]}
        (tmp_path / f"{name}.json").write_text(json.dumps(config))
    save_tokenizer(tmp_path / "tokenizer")
    for model, options, message in [
        (tmp_path / "BertModel.json", {}, "does not tell which head.*json:sequence-classification"),
        (tmp_path / "BertForQuestionAnswering.json", {}, "no rows for question-answering"),
        ("bert:masked", {}, "Did you mean 'masked-lm'"),
        ("llama:masked-lm", {}, "no masked-lm for llama. Name one of causal-lm"),
        ("vit", {}, "none of the heads"),
        ("roberta", {"tokenizer": str(tmp_path / "tokenizer")}, "needs a mask token"),
        ("roberta", {"label_column": "label"}, "is for a classifier"),
    ]:
        with pytest.raises(InputError, match=message):
            prepare(model, ROWS["masked-lm"], **options)
