import json

import pytest

from accum_bench.data.heads import MASKED_LM, SEQ2SEQ, SEQUENCE, TOKEN
from accum_bench.data.heads.columns import columns_for
from accum_bench.data.heads.labels import classes_of
from accum_bench.data.heads.rows import Encoder
from accum_bench.data.reader import read_corpus, samples_in
from accum_bench.data.shapes import Columns
from accum_bench.data.tokenizer import WordTokenizer
from accum_bench.data_summary.command import describe_file
from accum_bench.errors import InputError


def lines(*rows):
    return "\n".join(map(json.dumps, rows))


@pytest.fixture
def read(tmp_path):
    def run(head, name, content, known=(), **named):
        (path := tmp_path / name).write_text(content, encoding="utf-8")
        columns = columns_for(head, Columns(**named))
        corpus, items = read_corpus(path, columns, 100, 64), list(samples_in(path, columns))
        if head not in (SEQUENCE, TOKEN):
            return items, None
        known = {label: number for number, label in enumerate(known)}
        return items, classes_of(corpus.findings.labels, known, name)

    return run


def targets(read, labels, known=()):
    items, classes = read(
        SEQUENCE, "a.jsonl", lines(*({"text": "a", "label": e} for e in labels)), known
    )
    return [classes.targets_of(item.labels) for item in items], classes.size, classes.problem[:5]


@pytest.mark.parametrize(
    ("labels", "due", "size", "problem"),
    [
        (["spam", "Ham ", "SPAM", ""], [[1], [0], [1], []], 2, "singl"),
        ([1, "0", 1.0, True, "FALSE", None, "NA"], [[1], [0], [1], [1], [0], [], []], 2, "singl"),
        ([0, 3], [[0], [3]], 4, "singl"),
        ([10, 1, 2], [[2], [0], [1]], 3, "singl"),
        ([-1, 1], [[0], [1]], 2, "singl"),
        ([-1, 0, 1], [[0], [1], [2]], 3, "singl"),
        ([-1, 0, 2, -100], [[], [0], [2], []], 3, "singl"),
        (["none", "some"], [[0], [1]], 2, "singl"),
        ([2, "3,5", 0.25, "NaN"], [[2.0], [3.5], [0.25], []], 1, "regre"),
        ([[0, 1, 1], [1, 0, 0]], [[0, 1, 1], [1, 0, 0]], 3, "multi"),
        ([["b"], "['a', 'c']", []], [[0, 1, 0], [1, 0, 1], [0, 0, 0]], 3, "multi"),
        ([[2], [0]], [[2], [0]], 3, "singl"),
    ],
)
def test_labels_as_people_save_them(read, labels, due, size, problem):
    assert targets(read, labels) == (due, size, problem)


def test_a_models_own_classes_are_kept_where_the_labels_fit(read):
    known = ["POSITIVE", "NEUTRAL", "NEGATIVE"]
    assert targets(read, ["negative", "positive"], known)[:2] == ([[2], [0]], 3)
    assert targets(read, [1, 2], known)[:2] == ([[1], [2]], 3)
    assert targets(read, [1, 2, 3], known)[:2] == ([[0], [1], [2]], 3)
    assert targets(read, ["bad", "good"], known)[:2] == ([[0], [1]], 2)
    assert targets(read, [0, 1], ["LABEL_0"]) == ([[0.0], [1.0]], 1, "regre")


@pytest.mark.parametrize(
    ("name", "content", "named", "texts"),
    [
        ("a.csv", "\ufeffExport\r\n\r\nLabel;Text\r\n1;a, b\r\n", {}, ("a, b",)),
        ("a.tsv", "idx\tsentence\tlabel\n0\ta\t1\n", {}, ("a",)),
        ("a.txt", "review\tsentiment\na\t1\n", {}, ("a",)),
        ("a.csv", "premise,hypothesis,label\na,b,1\n", {}, ("a", "b")),
        ("a.csv", "body,label,stars\na,0,1\n", {"text": "body", "label": "Stars"}, ("a",)),
        ("a.csv", "q,r,label\na,b,1\n", {"prompt": ("q",), "completion": "r"}, ("a", "b")),
    ],
)
def test_the_columns_of_a_classification_file(read, name, content, named, texts):
    (item,), _ = read(SEQUENCE, name, content, **named)
    assert (item.texts, item.labels) == (texts, (1,))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", lines({"tokens": ["Ada", "'s", "#"], "ner_tags": ["B", "O", "O"]})),
        ("a.csv", "tokens,tags\n\"['Ada', \"\"'s\"\", '#']\",\"['B', 'O', 'O']\"\n"),
        ("a.csv", "words,labels\n\"['Ada' \"\"'s\"\"\n '#']\",['B' 'O' 'O']\n"),
        ("a.tsv", "tokens\ttags\nAda 's #\tB O O\n"),
        ("a.txt", "-DOCSTART- -X- -X- O\n\nAda NNP B-NP B\n's POS I-NP O\n# # O O\n\n"),
        ("a.tsv", '"word"\t"tag"\n"Ada"\t"B"\n"\'s"\t"O"\n"#"\t"O"\n'),
        ("a.csv", "sentence_id,words,labels\n7,Ada,B\n7,'s,O\n7,#,O\n"),
        ("a.csv", "Sentence #,Word,POS,Tag\nSentence: 1,Ada,N,B\n,'s,P,O\n,#,S,O\n"),
        ("a.tsv", "# id = 1\nAda\tB\n's\tO\n#\tO"),
        (
            "a.conllu",
            "".join(
                f"{n}\t{w}\t_\t{t}" + "\t_" * 6 + "\n"
                for n, w, t in [
                    ("1-2", "Ada's", "_"),
                    (1, "Ada", "B"),
                    (2, "'s", "O"),
                    (3, "#", "O"),
                ]
            ),
        ),
    ],
)
def test_tagged_words(read, name, content):
    (item,), classes = read(TOKEN, name, content)
    assert (item.texts, [*map(classes.id_of, item.labels)]) == (("Ada", "'s", "#"), [0, 1, 1])


def test_a_table_of_words_is_cut_where_the_sentence_changes(read):
    items, _ = read(TOKEN, "a.csv", "sentence_id,word,tag\n0,a,O\n0,b,O\n1,c,O\n,d,O\n2,e,O")
    assert [item.texts for item in items] == [("a", "b"), ("c", "d"), ("e",)]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "a", "completion": "b"},
        {"prompt": "a", "completion": "b", "input_ids": [5, 6]},
        {"text": "a", "summary": "b"},
        {"translation": {"en": "a", "de": "b"}},
    ],
)
def test_sources_and_targets(read, row):
    assert read(SEQ2SEQ, "a.jsonl", lines(row))[0][0].texts == ("a", "b")


def test_ready_ids_keep_their_labels_without_the_padding(read):
    def row(head, labels):
        given = {"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0], "labels": labels}
        (item,), classes = read(head, "a.jsonl", lines(given))
        return Encoder(head, WordTokenizer([], 300), classes, 8).row(item)[0][:4]

    assert row(SEQUENCE, 0) == ([5, 6], [0], 1, 2)
    assert row(TOKEN, [-100, 0, -100]) == ([5, 6], [-100, 0], 1, 2)
    assert row(MASKED_LM, [9, -100, -100]) == ([5, 6], [9, -100], 1, 2)
    assert row(SEQ2SEQ, [7, 8, 9, -100]) == ([5, 6], [7, 8, 9], 3, 5)


def test_masks_are_berts_and_the_same_every_time(read):
    (item,), _ = read(MASKED_LM, "a.csv", "sentence,label\n" + "ab " * 1000 + ",0")
    tokenizer = WordTokenizer([], 300)
    encoder = Encoder(MASKED_LM, tokenizer, None, 4000)
    (row, _), plain = encoder.row(item), tokenizer.encode_texts([item.texts[0].strip()], 4000).ids
    assert row == encoder.row(item)[0]
    assert 0.13 < row.targets / len(plain) < 0.17
    assert 0.73 < row.ids.count(tokenizer.mask_id) / row.targets < 0.87
    assert [i if e == -100 else e for i, e in zip(row.ids, row.labels, strict=True)] == plain


@pytest.mark.parametrize(
    ("head", "name", "content", "named", "message"),
    [
        (SEQUENCE, "a.csv", "text,stars\na,1", {}, "line 1.*--label-column"),
        (SEQUENCE, "a.csv", "text,stars\na,1", {"label": "star"}, "Did you mean 'stars'"),
        (SEQUENCE, "a.csv", "text,label\na,-1\nb,", {}, "No row of a.csv has a label"),
        (SEQUENCE, "a.csv", "text,label\na,0.5\nb,good", {}, "line 2 has the number.*line 3"),
        (SEQUENCE, "a.jsonl", lines({"text": "a", "label": {"a": 1}}), {}, "line 1.*holds a dict"),
        (SEQUENCE, "a.csv", "text,label\na,0\nb,#REF!\nc,1", {}, "line 3 has the name '#ref!'"),
        (TOKEN, "a.csv", "word,tag\na,O\nb,O", {}, "line 2.*sentence_id"),
        (TOKEN, "a.txt", "My tagged words\n\na O", {}, "line 3: 2 columns, where.*3"),
        (TOKEN, "a.csv", "tokens,tags\na b,O", {}, "line 2: 2 in 'tokens', but 1 in 'tags'"),
        (TOKEN, "a.csv", "tokens,tags\na b,[0 ... 1]", {}, "cut short"),
        (TOKEN, "a.txt", "This is only some plain text", {}, "line 1.*a word and, last, its tag"),
        (SEQ2SEQ, "a.jsonl", lines({"text": "a"}), {}, r"prompt \+ completion"),
        (SEQ2SEQ, "a.csv", "a\nb", {"text": "a"}, "takes no --text-column"),
    ],
)
def test_what_a_head_cannot_read_is_named(read, head, name, content, named, message):
    with pytest.raises(InputError, match=message):
        read(head, name, content, **named)


def test_the_data_command_counts_the_classes(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("id,text,label\n1,a,no\n2,bc,yes\n3,d,no\n4,e,\n5,,no\n")
    describe_file(tmp_path / "a.csv", {}, tmp_path / "a.json", SEQUENCE)
    answer = json.loads((tmp_path / "a.json").read_text())
    assert (answer["classes"], answer["unused_columns"]) == ({"no": 2, "yes": 1}, ["id"])
    assert (answer["supervised_tokens"], answer["rows_skipped"]) == (3, 2)
    assert "text as the input; label is the target" in capsys.readouterr().out
