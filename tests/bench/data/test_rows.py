from statistics import mean, pstdev

from accum_bench.data.corpus import draw
from accum_bench.data.docstrings import read_docstrings
from accum_bench.data.examples import Chat, Example, Turn, clipped
from accum_bench.data.rows import Row, encode
from accum_bench.data.tokenizer import WordTokenizer
from accum_bench.run.worker.strategies import ConfiguredStrategy
from accum_bench.workloads.recipe import TextRecipe, most_ragged_window
from accum_bench.workloads.runtime.text import TextWork


def test_a_larger_sample_starts_with_the_smaller():
    examples = [Example("", str(number)) for number in range(50)]
    small, total = draw(examples, 5)
    assert (small, total) == (draw(examples, 80)[0][:5], 50)
    assert small != examples[:5]


def test_a_drawn_chat_keeps_a_bounded_number_of_turns():
    chat = Chat((Turn("user", "a" * 5000),) * 100_000, "")
    assert 2**19 < sum(len(turn.content) for turn in clipped(chat, 8).turns) < 2**21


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
    loaded = [ConfiguredStrategy("naive", 2, work, ranks=2).load(rows, rank) for rank in range(2)]
    assert [len(pieces) for pieces in loaded] == [2, 2]
    assert [piece["labels"].shape[1] for piece in loaded[0]] == [4, 6]  # each its own padding
    labels = [x for pieces in loaded for p in pieces for x in p["labels"].flatten().tolist()]
    assert sorted(x for x in labels if x != -100) == [x for row in rows for x in row.ids[1:]]
