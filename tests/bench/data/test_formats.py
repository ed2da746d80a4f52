"""Data files as people save them, and as they break."""

import csv
import gzip
import hashlib
import io
import json
import tracemalloc
from itertools import count

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from accum_bench.data.examples import Chat, Example, Tokens, Turn
from accum_bench.data.formats import delimited, json_values, source
from accum_bench.data.reader import read_corpus, samples_in
from accum_bench.data.shapes import Columns
from accum_bench.errors import InputError

PAIRS = [("NA", "007"), ('a "b", c; d', "é\u2028\n\nf"), ("1.50", "null")]
USUAL = Columns()


def read(tmp_path, content, name="rows.jsonl", columns=USUAL):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(samples_in(path, columns))


def table(pairs, delimiter=",", header=("prompt", "completion")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *pairs])
    return text.getvalue()


def objects(pairs):
    return [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), content := io.BytesIO())
    return content.getvalue()


WRITERS = {
    "a.jsonl": lambda pairs: "\n\n".join(json.dumps(e, ensure_ascii=False) for e in objects(pairs)),
    "a.json": lambda pairs: json.dumps(objects(pairs), indent=2),
    "wrapped.json": lambda pairs: json.dumps({"version": 1, "data": objects(pairs)}),
    "unnamed": lambda pairs: json.dumps(objects(pairs)),
    "a.csv": table,
    "a.TSV": lambda pairs: table(pairs, "\t"),
    "excel.txt": lambda pairs: table(pairs, "\t"),
    "semicolons.csv": lambda pairs: "sep=;\n" + table(pairs, ";") + ";\n\n",
    "title.csv": lambda pairs: "Text,\n\n" + table(pairs, header=(" Prompt", "COMPLETION ")),
}
SAVERS = {
    "plain": str.encode,
    "marked": lambda text: text.encode("utf-8-sig"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


def expected(pairs):
    return [Example(f"{prompt}\n", completion) for prompt, completion in pairs]


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize("name", WRITERS)
def test_every_form_gives_the_same_rows(tmp_path, name, saver):
    content = SAVERS[saver](WRITERS[name](PAIRS))
    assert read(tmp_path, content, name + (".gz" if saver == "gzip" else "")) == expected(PAIRS)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_parquet(tmp_path, pack):
    assert read(tmp_path, pack(parquet(objects(PAIRS))), "a.parquet") == expected(PAIRS)


def test_plain_text_has_a_row_a_line(tmp_path):
    assert read(tmp_path, "[1] a,b\r\n\r\n007", "a.txt") == [("", "[1] a,b"), ("", "007")]


CHAT = (Turn("user", "q"), Turn("assistant", "a"))
MESSAGES = [turn._asdict() for turn in CHAT]


@pytest.mark.parametrize(
    ("row", "sample"),
    [
        ({"text": "a"}, ("", "a")),
        ({"Question ": "q", "ANSWER": 1.50}, ("q\n", "1.5")),
        ({"instruction": "i", "input": "n", "output": "o"}, ("i\nn\n", "o")),
        ({"instruction": "i", "input": None, "output": "o", "text": "i o"}, ("i\n", "o")),
        ({"prompt": None, "completion": None, "text": "t"}, ("", "t")),
        ({"text": "half \ud83d"}, ("", "half ?")),
        ({"messages": MESSAGES}, Chat(CHAT, "")),
        ({"messages": json.dumps(MESSAGES)}, Chat(CHAT, "")),
        ({"prompt": MESSAGES[:1], "completion": MESSAGES[1:]}, Chat(CHAT, "")),
        (
            {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]},
            Chat(CHAT, ""),
        ),
        ({"input_ids": [5, 6], "text": "t"}, Tokens([5, 6], [5, 6], "")),
        (
            {"input_ids": [0, 5, 6], "labels": [0, -100, 6], "attention_mask": [0, 1, 1]},
            Tokens([5, 6], [-100, 6], ""),
        ),
    ],
)
def test_shapes(tmp_path, row, sample):
    (found,) = read(tmp_path, json.dumps(row))
    assert (found if isinstance(found, Example) else found._replace(place="")) == sample


def test_other_columns_are_named(tmp_path):
    content = "Title,My Body,Reply,text\nt,b,r,x\n"
    columns = Columns(prompt=("title", "my body"), completion="Reply")
    assert read(tmp_path, content, "a.csv", columns) == [("t\nb\n", "r")]
    with pytest.raises(InputError, match=r"line 1: Unknown column 'replay'\. Did you mean 'reply'"):
        read(tmp_path, content, "a.csv", Columns(text="replay"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": ', "line 2: not JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b"\n{"text": "c"}\n', "line 2: not JSON"),
        ("a.json", '[\n{"text": "a"},\n3]', "line 3: not an object"),
        ("a.json", '[{"text": "a"}', "ends inside the list"),
        ("a.jsonl", '{"title": "a"}', r"line 1: has the fields \['title'\].*--text-column"),
        ("a.jsonl", '{"text": ["a"]}', "'text' holds a list"),
        ("a.jsonl", '{"text": "a", "Text": "b"}', "two fields"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "\xe9"}', "line 2: not UTF-8"),
        ("a.csv", "text\na".encode("utf-16-le"), "line 1: not UTF-8"),
        ("a.jsonl", "[" * 100_000, "nested too deeply"),
        ("a.jsonl", '{"text": "a", "b": ' + "[" * 100 + "]" * 100 + "}", "nested too deeply"),
        ("a.jsonl", "\n", "holds no rows"),
        ("a.csv", 'text\n"a\nb"\nc,d\n', "line 4: 2 cells, where the header has 1"),
        ("a.csv", 'prompt,completion\na,b\n"c,d\ne,f\n', "line 3: a cell starts with"),
        ("a.tsv", "x\ty\na, b, c, d\te\n", r"line 1: has the fields \['x', 'y'\]"),
        ("a.csv", "text,Text\na,b\n", "two columns"),
        ("a.jsonl", '{"messages": [{"role": "asistant", "content": "a"}]}', "mean 'assistant'"),
        ("a.jsonl", '{"input_ids": [1, 2], "labels": [1]}', "2 input_ids, but 1 in labels"),
        ("a.jsonl", '{"input_ids": [1.5]}', "whole numbers"),
        ("a.jsonl", '{"input_ids": [1, 99999999999999999999]}', "line 1: .*past any vocabulary"),
        ("a.jsonl", '{"input_ids": [' + "9" * 5000 + "]}", "line 1: .*thousands of digits"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 99)[:-12], "gzip is broken"),
        ("a.parquet", b"PAR1 cut off", "not readable as Parquet"),
        ("a.xlsx", b"PK\x03\x04", "a spreadsheet"),
        ("a.dat", "a b", "does not tell its format"),
    ],
    ids=count(),
)
def test_broken_files_are_named(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(tmp_path, content, name)


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", '\n{"text": "'), ("a.txt", "\n"), ("a.csv", "text\n")]
)
def test_a_row_past_the_limit_is_refused(tmp_path, monkeypatch, name, start):
    for module in (source, json_values, delimited):
        monkeypatch.setattr(module, "LONGEST_ROW", 1000)
    with pytest.raises(InputError, match="line 2: this row is longer than the limit"):
        read(tmp_path, start + "a" * 5000, name)


@pytest.mark.parametrize("limit", ["LONGEST_ROW", "_MOST_LINES"])
@pytest.mark.parametrize("line", ["a\n", '","\n'])
def test_an_open_quote_is_refused_without_reading_on(tmp_path, monkeypatch, limit, line):
    monkeypatch.setattr(delimited, limit, 100)
    with pytest.raises(InputError, match=r"line 3: a double quote is still open on line \d\d\d?,"):
        read(tmp_path, 'text\nb\n"' + line * 5000, "a.csv")


@pytest.mark.parametrize("name", ["a.jsonl", "unnamed.json", "a.csv"])
def test_only_the_sample_is_held(tmp_path, name):
    path = tmp_path / name
    write = WRITERS.get(name, WRITERS["unnamed"])
    path.write_text(write([(str(number), "word " * 4000) for number in range(1000)]))
    tracemalloc.start()
    corpus = read_corpus(path, USUAL, 5, 16)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (corpus.rows_read, len(corpus.sample)) == (1000, 5)
    assert corpus.sha256 == hashlib.sha256(path.read_bytes()).hexdigest()
    assert peak < path.stat().st_size / 3


texts = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"), min_size=1)


@given(
    st.lists(st.tuples(texts.filter(str.strip), texts), min_size=1, max_size=4),
    st.sampled_from(list(WRITERS)),
    st.integers(1, 40),
)
def test_any_text_survives(tmp_path, monkeypatch, pairs, name, block):
    monkeypatch.setattr(json_values, "_BLOCK", block)
    assert read(tmp_path, WRITERS[name](pairs), name) == expected(pairs)


@given(st.sampled_from([*WRITERS, "a.parquet"]), st.data())
def test_a_damaged_file_is_read_or_named(tmp_path, name, data):
    content = parquet(objects(PAIRS)) if name == "a.parquet" else WRITERS[name](PAIRS).encode()
    start = data.draw(st.integers(0, len(content)))
    damaged = content[:start] + data.draw(st.binary(max_size=4))
    damaged += content[start + data.draw(st.integers(0, 30)) :]
    try:
        answer = all(isinstance(each, Example) for each in read(tmp_path, damaged, name))
    except InputError as error:
        answer = name in str(error)
    assert answer


fields = st.sampled_from(["text", "messages", "input_ids", "labels", "role", "content", "prompt"])
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["user", "[1]", ""]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(fields, inner, max_size=3),
)


@given(st.dictionaries(fields, values))
def test_any_object_is_read_or_named(tmp_path, row):
    try:
        answer = bool(read(tmp_path, json.dumps(row)))
    except InputError as error:
        answer = "line 1" in str(error)
    assert answer
