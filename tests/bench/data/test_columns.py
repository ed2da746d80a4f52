"""Columns that change what is trained: each is honoured, refused or named, in every format."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from accum_bench.data.corpus import Findings
from accum_bench.data.examples import Tokens
from accum_bench.data.reader import samples_in
from accum_bench.data.rows import row_of
from accum_bench.data.shapes import Columns
from accum_bench.data.tokenizer import WordTokenizer
from accum_bench.data_summary.command import describe_file
from accum_bench.errors import InputError
from accum_bench.report.phrases import describe_data
from accum_bench.suites.suite import load_suite
from accum_bench.workloads.prepare import prepare_workloads

USUAL = Columns()


def save(tmp_path, rows, suffix="jsonl"):
    path = tmp_path / f"rows.{suffix}"
    names = list(dict.fromkeys(name for row in rows for name in row))
    if suffix == "parquet":
        pq.write_table(pa.table({name: [row.get(name) for row in rows] for name in names}), path)
    elif suffix == "csv":
        cells = [
            {k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in row.items()}
            for row in rows
        ]
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, names)
            writer.writeheader()
            writer.writerows(cells)
    else:
        path.write_text("\n".join(map(json.dumps, rows)))
    return path


def shown(path, columns=USUAL):
    """Each row as text, with its targets in «» and $ for the end mark; and the unused columns."""
    found, texts = Findings(), []
    for sample in samples_in(path, columns, found):
        row, text = row_of(sample, WordTokenizer([], 300)), ""
        for n, (each, label) in enumerate(zip(row.ids, row.labels or row.ids, strict=True)):
            piece = "$" if each == 256 else str(each) if isinstance(sample, Tokens) else chr(each)
            text += f"«{piece}»" if n >= row.first_target and label != -100 else piece
        texts.append(text.replace("»«", ""))
    return " | ".join(texts), list(found.unused)


def user(content, **more):
    return {"role": "user", "content": content, **more}


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


def said(speaker, value, **more):
    return {"from": speaker, "value": value, **more}


ADD = {"name": "add", "parameters": {"maximum": 9}}
TOOLS = '[{"type": "function", "function": {"name": "add", "parameters": {"maximum": 9}}}]'
CALL = '{"name": "add", "arguments": {"a": 1.5}}'
CALLED = f"system: {TOOLS}\nuser: q\nassistant: «{CALL}$»tool: 2\nassistant: «a$»"
TEXT_CALL = {"name": "add", "arguments": '{"a":1.5}'}
TWO_ROUNDS = "user: q\nassistant: a$user: r\nassistant: «b$»"
IDS = {"input_ids": [1, 2, 3, 4, 5]}
ROWS = {
    "weight": (
        {"messages": [user("q", weight=1), reply("a", weight=0), user("r"), reply("b")]},
        TWO_ROUNDS,
    ),
    "loss": (
        {"messages": [user("q"), reply("a", loss=False), user("r"), reply("b", loss=True)]},
        TWO_ROUNDS,
    ),
    "train": (
        {"conversations": [said("human", "q", train=True), said("gpt", "a", train=False)]},
        "user: «q$»assistant: a$",
    ),
    "ShareGPT's speakers": (
        {"conversations": [said("user", "q"), *(said(s, s) for s in ("bing", "bard", "chatgpt"))]},
        "user: q\nassistant: «bing$»assistant: «bard$»assistant: «chatgpt$»",
    ),
    "train_detail": (
        {
            "conversations": [
                said("gpt", "abcd", train_detail=[{"begin_offset": 1, "end_offset": 2, "train": 1}])
            ]
        },
        "assistant: a«bc»d$",
    ),
    "parts": (
        {"messages": [reply([{"type": "text", "text": "a", "weight": 0}, {"text": "b"}])]},
        "assistant: a«b$»",
    ),
    "reasoning": (
        {"messages": [{"role": "developer", "content": "s"}, reply("a", reasoning_content="t")]},
        "system: s\nassistant: «<think>t</think>\na$»",
    ),
    "tool_calls": (
        {
            "messages": [
                user("q"),
                reply(None, tool_calls=[{"id": "c", "type": "function", "function": TEXT_CALL}]),
                {"role": "tool", "tool_call_id": "c", "content": "2"},
                reply("a"),
            ],
            "tools": json.loads(TOOLS),
        },
        CALLED,
    ),
    "function_call": (
        {
            "messages": [
                user("q"),
                reply(None, function_call=json.loads(CALL)),
                {"role": "function", "name": "add", "content": "2"},
                reply("a"),
            ],
            "functions": [ADD],
        },
        CALLED,
    ),
    "observation": (
        {
            "conversations": [
                *(said("human", "q"), said("function_call", CALL)),
                *(said("observation", "2"), said("gpt", "a")),
            ],
            "tools": json.dumps([ADD]),
        },
        CALLED,
    ),
    "tools that the system prompt has": (
        {"messages": [reply("a")], "system": json.dumps(ADD), "tools": [ADD]},
        f"system: {json.dumps(ADD)}\nassistant: «a$»",
    ),
    "history": (
        {"instruction": "i", "input": "n", "output": "o", "system": "s", "history": [["q", "a"]]},
        "system: s\nuser: q\nassistant: «a$»user: i\nn\nassistant: «o$»",
    ),
    "no history": ({"instruction": "i", "output": "o", "system": " ", "history": []}, "i\n«o$»"),
    "Dolly": ({"instruction": "i", "context": "c", "response": "r"}, "i\nc\n«r$»"),
    "context": ({"question": "q", "context": ["c", "d"], "answer": "a"}, "c\nd\nq\n«a$»"),
    "context in the prompt": ({"prompt": "c q", "context": "c", "completion": "a"}, "c q\n«a$»"),
    "answers": ({"context": "c", "question": "q", "answers": {"text": ["a", "b"]}}, "c\nq\n«a$»"),
    "answers listed": ({"context": "c", "question": "q", "answers": [{"text": "a"}]}, "c\nq\n«a$»"),
    "no answer": ({"context": "c", "question": "q", "answers": {"text": []}}, "c\nq\n$"),
    "replies in a prompt": (
        {"prompt": [user("q"), reply("a"), user("r")], "completion": [reply("b")]},
        TWO_ROUNDS,
    ),
    "chosen": ({"prompt": "q", "chosen": "a", "rejected": "b"}, "q\n«a$»", "rejected"),
    "chosen alone": (
        {"chosen": "it is blue", "rejected": "it is black"},
        "it is« blue$»",
        "rejected",
    ),
    "chosen chat": (
        {
            "prompt": "q",
            "chosen": [user("q"), reply("a"), user("r"), reply("b")],
            "rejected": [user("q"), reply("a"), user("r"), reply("c")],
        },
        TWO_ROUNDS,
        "rejected",
    ),
    "chosen chat with another prompt": (
        {"prompt": "p", "chosen": [user("q"), reply("a")]},
        "user: q\nassistant: «a$»",
        "prompt",
    ),
    "chosen turn": (
        {
            "conversations": [said("human", "q"), said("gpt", "a"), said("human", "r")],
            "chosen": said("gpt", "b"),
        },
        TWO_ROUNDS,
    ),
    "preferred_output": (
        {"input": {"messages": [user("q")]}, "preferred_output": [reply("a")]},
        "user: q\nassistant: «a$»",
    ),
    "good label": ({"prompt": "q", "completion": "a", "label": True}, "q\n«a$»"),
    "bad label": ({"prompt": "q", "completion": "a", "label": False}, "$"),
    "row of weight 0": ({"text": "ab", "weight": 0.0}, "$"),
    "other meanings": (
        {"question": "q", "answer": "a", "history": "none", "label": 2},
        "q\n«a$»",
        *("history", "label"),
    ),
    "unused": (
        {"ID": 7, "messages": [reply("a", score=0)], "system": None},
        "assistant: «a$»",
        *("messages[].score", "ID"),
    ),
    "second system prompt": (
        {"messages": [{"role": "system", "content": "s"}, reply("a")], "system": "t"},
        "system: s\nassistant: «a$»",
        "system",
    ),
    "masks": (
        IDS | {"assistant_masks": [0, 1, 1, 0, 1], "completion_mask": [0, 0, 1, 1, 1]},
        "12«3»4«5»",
    ),
    "mask and labels": (
        IDS | {"labels": [1, -100, 3, 4, 5], "loss_mask": [1.0, 1.0, 1.0, 0.0, 0.0]},
        "12«3»45",
    ),
    "mask beside text": (
        IDS | {"prompt": "q", "completion": "a", "completion_mask": [False] * 4 + [True]},
        "1234«5»",
        *("prompt", "completion"),
    ),
    "labels beside a chat": (
        IDS | {"labels": [-100, -100, 3, 4, -100], "messages": [user("q"), reply("a")]},
        "12«34»5",
        "messages",
    ),
    "ids beside text": (IDS | {"question": "q", "answer": "a"}, "1«2345»", "question", "answer"),
    "no ids beside text": ({"input_ids": [], "prompt": "q", "completion": "a"}, "q\n«a$»"),
    "ids of a bad reply": (
        IDS | {"prompt": "q", "completion": "a", "label": False},
        "$",
        *("prompt", "completion"),
    ),
    "shift_labels": (IDS | {"shift_labels": [-100, 3, -100, 5, 6]}, "12«3»4«56»"),
    "seq_lengths": (IDS | {"seq_lengths": [2, 3]}, "1«2» | 3«45»"),
    "cu_seqlens": (IDS | {"cu_seqlens": [0, 2, 5]}, "1«2» | 3«45»"),
    "position_ids": (IDS | {"position_ids": [0, 1, 0, 1, 2]}, "1«2» | 3«45»"),
    "numbered attention": (IDS | {"attention_mask": [1, 1, 2, 2, 0]}, "1«2» | 3«4»"),
    "padding": (
        IDS | {"attention_mask": [0, 0, 1, 1, 1], "position_ids": [1, 1, 0, 1, 2]},
        "3«45»",
    ),
}


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("name", ROWS)
def test_conventions(tmp_path, name, suffix):
    row, text, *unused = ROWS[name]
    assert shown(save(tmp_path, [row], suffix)) == (text, unused)


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_a_row_gains_nothing_from_the_others(tmp_path, suffix):
    calls = [{"function": {"name": "f", "arguments": {key: 1}}} for key in "ab"]
    rows = [{"messages": [reply(None, tool_calls=[call])]} for call in calls]
    rows += [{"prompt": "p", "completion": "c"}, {"prompt": "p", "chosen": "d"}]
    texts = [f'assistant: «{{"name": "f", "arguments": {{"{key}": 1}}}}$»' for key in "ab"]
    assert shown(save(tmp_path, rows, suffix)) == (" | ".join([*texts, "p\n«c$»", "p\n«d$»"]), [])


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    ("row", "labels", "text", "unused"),
    [
        ({"prompt": "q", "completion": "a"}, [0, 1, None], "$ | q\n«a$» | q\n«a$»", []),
        ({"messages": [reply("a")]}, [1.0, 0.0], "assistant: «a$» | $", []),
        ({"prompt": "q", "completion": "a"}, [0, 2], "q\n«a$» | q\n«a$»", ["label"]),
        ({"prompt": "q", "completion": "a"}, ["false", "half"], "q\n«a$» | q\n«a$»", ["label"]),
        ({"text": "ab"}, [0, 1], "a«b$» | a«b$»", ["label"]),
        ({"input_ids": [1, 2], "text": "ab"}, [0], "1«2»", ["text", "label"]),
    ],
)
def test_a_verdict_skips_a_row_and_a_class_does_not(tmp_path, row, labels, text, unused, suffix):
    path = save(tmp_path, [row | {"label": each} for each in labels], suffix)
    assert shown(path) == (text, unused)


def test_each_skipped_row_is_counted_under_its_cause(tmp_path, capsys):
    pairs = [("a", True), ("a", False), ("a", 0), ("", 1)]
    path = save(tmp_path, [{"prompt": "q", "completion": c, "label": v} for c, v in pairs])
    describe_file(path, {}, answer := tmp_path / "answer.json")
    counts = json.loads(answer.read_text())
    assert (counts["rows_skipped"], counts["rows_unwanted"], counts["unused_columns"]) == (3, 2, [])
    lines = "2 rows skipped for a label or weight of 0 or false\n1 row skipped for having no target"
    assert lines in capsys.readouterr().out
    [prepared] = prepare_workloads(load_suite("default", {"data": str(path)}), tmp_path, print)
    assert "1 passed over for having no target and 2 for a label" in describe_data(
        prepared.workload
    )


def test_squad_as_it_was_published(tmp_path):
    asked = [{"question": each, "answers": [{"text": each.upper()}], "id": "1"} for each in "qr"]
    article = {"title": "t", "paragraphs": [{"context": "c", "qas": asked}]}
    text = "c\nq\n«Q$» | c\nr\n«R$»"
    whole = save(tmp_path, [{"version": "1.1", "data": [article]}], "json")
    assert shown(whole) == (text, ["version", "title", "id"])
    assert shown(save(tmp_path, [article], "parquet")) == (text, ["title", "id"])


def test_a_separator_at_the_end_of_each_line_is_no_column(tmp_path):
    (path := tmp_path / "a.csv").write_text("prompt,completion,\nq,a,\n")
    assert shown(path) == ("q\n«a$»", [])


def test_named_columns_are_all_that_is_used(tmp_path):
    path = save(tmp_path, [{"q": "q", "a": "a", "system": "s", "weight": 2.5}])
    assert shown(path, Columns(prompt=("q",), completion="a")) == ("q\n«a$»", ["system", "weight"])


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [reply("a", weight=0.5)]}, "turn 1 .*'weight' holds 0.5.* Write 0 or 1"),
        ({"text": "a", "weight": "#N/A"}, "'weight' holds #N/A.* rename it"),
        ({"messages": [reply("a", weight=float("inf"))]}, "'weight' holds (inf|Infinity)"),
        ({"text": "a", "weight": 2}, "'weight' holds 2"),
        ({"messages": [user([{"type": "image_url", "image_url": "x"}])]}, "not text but image_url"),
        ({"messages": [reply("a")], "images": ["x.png"]}, "--messages-column messages"),
        ({"messages": [reply("a", tool_calls=[{"id": "c"}])]}, "needs a name"),
        ({"messages": [{"role": "user", "text": "a"}]}, "needs role and content"),
        ({"messages": [reply("a")], "loss_mask": [1]}, "has no input_ids"),
        ({"messages": [reply("a")], "chat_template_kwargs": "on"}, "holds no object"),
        ({"instruction": "i", "output": "o", "history": [["q"]]}, "has to be a pair"),
        ({"question": "q", "answers": "{'text': ['a']}"}, "json.dumps"),
        (IDS | {"assistant_masks": [1, 1]}, "5 input_ids, but 2 in assistant_masks"),
        (IDS | {"loss_mask": [0.5] * 5}, "'loss_mask' holds 0.5"),
        (IDS | {"seq_lengths": [2, 2]}, "does not divide"),
        (IDS | {"seq_lengths": [7, -2]}, "does not divide"),
        (IDS | {"position_ids": [0, 1, 5, 6, 7]}, "skip or repeat"),
        (IDS | {"labels": [2**62] * 5}, "in labels is past any vocabulary"),
        (IDS | {"labels": [-1] * 5}, "negative"),
        ({"input_ids": [True, False]}, "whole numbers"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, row, message, suffix):
    with pytest.raises(InputError, match=f"rows.{suffix}, (line|row) [12]: .*{message}"):
        shown(save(tmp_path, [row], suffix))


def test_unused_columns_are_named_by_data_and_before_a_run(tmp_path, capsys):
    path = save(tmp_path, [{"text": "a b"}, {"text": "a b", "source": "x"}])
    describe_file(path, {}, answer := tmp_path / "answer.json")
    assert json.loads(answer.read_text())["unused_columns"] == ["source"]
    assert "Unused columns: source." in capsys.readouterr().out
    prepare_workloads(load_suite("default", {"data": str(path)}), tmp_path, (lines := []).append)
    assert lines == ["rows.jsonl: Unused columns: source."]


def test_an_id_past_the_vocabulary_is_found_beyond_the_cut(tmp_path):
    path = save(tmp_path, [IDS, {"input_ids": [1] * 9 + [2**21]}])
    with pytest.raises(InputError, match="line 2: the id 2097152 is past"):
        prepare_workloads(
            load_suite("default", {"data": str(path), "max_length": 4}), tmp_path, print
        )


values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["a", "[1]", "{", ""]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["text", "role", "name", "function"]), inner, max_size=2)
    ),
    max_leaves=5,
)


@given(st.sampled_from(list(ROWS)), values, st.data())
def test_any_value_in_any_place_is_read_or_named(tmp_path, name, value, data):
    inner = row = json.loads(json.dumps(ROWS[name][0]))
    while True:
        key = data.draw(st.sampled_from([*inner] if isinstance(inner, dict) else range(len(inner))))
        if not (inner[key] and isinstance(inner[key], list | dict) and data.draw(st.booleans())):
            break
        inner = inner[key]
    inner[key] = value
    try:
        answer = isinstance(shown(save(tmp_path, [row]))[0], str)
    except InputError as error:
        answer = "line 1" in str(error)
    assert answer
