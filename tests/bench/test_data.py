import hashlib
import json
from statistics import mean, pstdev

import pytest

from accum_bench.data.corpus import Example, draw
from accum_bench.data.docstrings import read_docstrings
from accum_bench.data.jsonl import read_jsonl
from accum_bench.data.rows import Row, encode
from accum_bench.data.tokenizer import WordTokenizer
from accum_bench.errors import InputError
from accum_bench.worker.entrants import Entrant
from accum_bench.worker.text_work import TextWork
from accum_bench.workloads.recipe import TextRecipe, most_ragged_window


def read(tmp_path, content):
    path = tmp_path / "rows.jsonl"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_jsonl(path, 10)


@pytest.mark.parametrize(
    ("row", "example"),
    [
        ({"text": "a"}, ("", "a")),
        ({"prompt": "p", "completion": "c", "id": 3}, ("p\n", "c")),
        ({"Question ": "q", "ANSWER": 1.50}, ("q\n", "1.5")),
        ({"instruction": "i", "input": "n", "output": "o"}, ("i\nn\n", "o")),
        ({"instruction": "i", "input": None, "output": "o"}, ("i\n", "o")),
        ({"instruction": "i", "output": "o", "text": "i o"}, ("i\n", "o")),
        ({"text": "half \ud83d"}, ("", "half ?")),
    ],
)
def test_shapes(tmp_path, row, example):
    assert read(tmp_path, json.dumps(row)).sample == [example]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_save_them(tmp_path, encoding):
    content = '{"text": "é\u2028NA"}\r\n\r\n{"text": "007"}\r\n'.encode(encoding)
    corpus = read(tmp_path, content)
    assert sorted(each.completion for each in corpus.sample) == ["007", "é\u2028NA"]
    assert (corpus.rows_read, corpus.sha256) == (2, hashlib.sha256(content).hexdigest())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"text": "a"}\n{"text": ', "line 2: not JSON"),
        ('[{"text": "a"}]', "line 1: not an object"),
        ('{"title": "a"}', r"line 1: has the fields \['title'\]"),
        ('{"text": ["a"]}', "'text' holds a list"),
        (b'{"text": "a"}\n{"text": "\xe9"}', "line 2: not UTF-8"),
        ("[" * 100_000, "nested too deeply"),
        ("\n", "holds no rows"),
    ],
    ids=range(7),
)
def test_broken_files_are_named(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


def test_a_larger_sample_starts_with_the_smaller():
    examples = [Example("", str(number)) for number in range(50)]
    small, total = draw(examples, 5)
    assert (small, total) == (draw(examples, 80)[0][:5], 50)
    assert small != examples[:5]


def test_the_builtin_text_is_plentiful_and_ragged():
    corpus = read_docstrings(500)
    lengths = [len(each.completion) for each in corpus.sample]
    assert corpus.rows_read > 1000
    assert pstdev(lengths) > mean(lengths) / 2


def test_cut_and_skipped_rows_are_counted():
    examples = [
        Example("ab", "c"),
        Example("a", "bcdefg"),
        Example("abcde", "f"),
        Example("a", " "),
    ]
    encoded = encode(examples, WordTokenizer([], 300), max_length=5, wanted=9)
    assert encoded.rows == [Row([97, 98, 99, 256], 2), Row([97, 98, 99, 100, 101], 1)]
    assert (encoded.truncated, encoded.skipped) == (1, 2)


def test_the_verified_window_is_the_most_ragged():
    rows = [Row([0] * length, 1) for length in (5, 5, 2, 9, 4, 5)]
    assert most_ragged_window(TextRecipe(model="", max_length=9, rows=rows), batch=2, steps=3) == 1


def test_ranks_get_every_row_once_and_the_same_k():
    rows = [Row([number] * (number + 1), 1) for number in range(1, 6)]
    work = TextWork(TextRecipe(model="", max_length=16, rows=rows))
    loaded = [Entrant("naive", 2, work, ranks=2).load(rows, rank) for rank in range(2)]
    assert [len(pieces) for pieces in loaded] == [2, 2]
    assert [piece["labels"].shape[1] for piece in loaded[0]] == [4, 6]  # each its own padding
    labels = [x for pieces in loaded for p in pieces for x in p["labels"].flatten().tolist()]
    assert sorted(x for x in labels if x != -100) == [x for row in rows for x in row.ids[1:]]
