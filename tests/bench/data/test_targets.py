"""Which tokens of a chat or of ready ids are targets, and what accum-bench data counts."""

import json

import pytest

from accum_bench.data.collate import collate
from accum_bench.data.examples import Chat, Tokens, Turn
from accum_bench.data.rows import row_of
from accum_bench.data.tokenizer import WordTokenizer
from accum_bench.data_summary.command import describe_file
from accum_bench.errors import InputError
from accum_bench.suites.suite import load_suite
from accum_bench.workloads.huggingface import PretrainedTokenizer
from accum_bench.workloads.prepare import prepare_workloads

SPOKEN = [("system", "a"), ("user", "b"), ("assistant", "assistant"), ("user", "a b")]
CHAT = Chat(tuple(Turn(*each) for each in [*SPOKEN, ("assistant", "a b")]), "here")
TEMPLATE = (
    "{% for m in messages %}<s> {{ m.role }} {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}<s> assistant {% endif %}"
)


def targets(row):
    return [each for each in collate([row])["labels"][0].tolist() if each != -100]


def pretrained(folder, template):
    tokenizers, transformers = map(pytest.importorskip, ("tokenizers", "transformers"))
    words = ["<s>", "</s>", "system", "user", "assistant", "a", "b", "?"]
    inner = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "?")
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=template
    ).save_pretrained(folder)
    return PretrainedTokenizer(str(folder)), words


def test_only_the_assistant_is_supervised_under_a_template(tmp_path):
    tokenizer, words = pretrained(tmp_path, TEMPLATE)
    row = row_of(CHAT, tokenizer)
    assert " ".join(words[each] for each in row.ids[:8]) == "<s> system a </s> <s> user b </s>"
    assert " ".join(words[each] for each in targets(row)) == "assistant </s> a b </s>"
    assert row.targets == 5


def test_a_template_that_refuses_names_the_row(tmp_path):
    tokenizer, _ = pretrained(tmp_path, "{{ raise_exception('no system turn') }}")
    with pytest.raises(InputError, match=r"here: .* no system turn"):
        row_of(CHAT, tokenizer)


def test_and_without_one():
    row = row_of(CHAT, WordTokenizer([], 300))
    assert targets(row) == [*b"assistant", 256, *b"a b", 256]
    assert bytes(row.ids[: row.first_target]) == b"system: a\nuser: b\nassistant: "


def test_ready_labels_keep_their_gaps():
    row = row_of(Tokens([1, 2, 3, 4, 5], [1, 2, -100, 9, 5], ""), WordTokenizer([], 300))
    assert (targets(row), row.targets, row.part(0, 3).targets) == ([2, 9, 5], 3, 1)


def test_the_builtin_model_makes_room_for_ready_ids(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"input_ids": [1, 50256]}')
    (prepared,) = prepare_workloads(load_suite("default", {"data": str(path)}), tmp_path, print)
    assert prepared.recipe.model.vocabulary == 50257


def test_data_counts_every_row(tmp_path, capsys):
    rows = [{"input_ids": [1] * length} for length in (2, 20, 1)]
    (path := tmp_path / "a.json").write_text(json.dumps(rows))
    describe_file(path, {"max_length": 10, "batch": 2, "micro_batch": 1}, tmp_path / "answer.json")
    assert json.loads((tmp_path / "answer.json").read_text()) == {
        "rows": 3,
        "tokens": 12,
        "supervised_tokens": 10,
        "rows_truncated": 1,
        "rows_skipped": 1,
        "rows_unwanted": 0,
        "unused_columns": [],
        "files": [str(path)],
        "padding_waste": 0,
        "naive_misplaced_weight": pytest.approx(0.4),
    }
    printed = capsys.readouterr().out
    assert "1 row truncated" in printed
    assert "0.56 to 5.00 times its due weight" in printed
