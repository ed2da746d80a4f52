"""Folders of shards, saved datasets and Arrow files."""

import gzip
import json
import re
from pathlib import Path
from uuid import UUID

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from accum_bench.data.corpus import Findings
from accum_bench.data.reader import read_corpus, samples_in
from accum_bench.data.shapes import Columns
from accum_bench.data_summary.command import describe_file
from accum_bench.errors import InputError


def folder_of(root, names):
    """Each file has one row, whose text is its name."""
    for name in names:
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        table, line = pa.table({"text": [name]}), json.dumps({"text": name}).encode()
        if path.suffix == ".parquet":
            pq.write_table(table, path)
        elif path.suffix in (".arrow", ".feather"):
            new = pa.ipc.new_stream if path.suffix == ".arrow" else pa.ipc.new_file
            with new(str(path), table.schema) as writer:
                writer.write_table(table)
        else:
            path.write_bytes(gzip.compress(line) if path.suffix == ".gz" else line)
    return root


def texts(path, findings=None):
    return [each.completion for each in samples_in(path, Columns(), findings)]


@pytest.mark.parametrize(
    ("read", "named", "ignored"),
    [
        (
            "p-2.jsonl p-9.arrow p-10.jsonl.gz p-11.feather",
            "notes.txt",
            "README.md .p.json _SUCCESS",
        ),
        ("data/train-0-of-2.parquet data/train-1-of-2.parquet", "data/test-0-of-1.parquet", ""),
        ("train/0.jsonl train/1.jsonl", "dev/0.jsonl", "dataset_info.json .cache/train/0.json"),
        ("pretraining.jsonl", "my_eval.jsonl", ""),
        ("test-1.jsonl test-2.jsonl", "", ""),
        ("part-a.jsonl part-b.jsonl", "", ""),
        ("xaa.jsonl xab.jsonl", "", ""),
        ("day=2024-01-31/part-0.parquet day=2024-02-01/part-0.parquet", "", ""),
        ("train-0-of-2-9f86d081884c7d65.parquet train-1-of-2-fcde2b2edba56bf4.parquet", "", ""),
        (" ".join(f"{n}-{UUID(int=7 ** (44 + n))}.jsonl" for n in range(2)), "", ""),
    ],
)
def test_one_split_is_read_in_order_and_the_rest_is_named(tmp_path, read, named, ignored):
    root = folder_of(tmp_path, reversed(f"{read} {named} {ignored}".split()))
    assert texts(root, found := Findings()) == read.split()
    lists = [", ".join(read.split()), *named.split()]
    assert [note.split(": ")[1] for note in found.notes] == [f"{each}." for each in lists]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("dev.jsonl test.jsonl", "several splits and none for training: dev.jsonl, test.jsonl"),
        ("main/train.jsonl hard/train.jsonl", "several subsets"),
        ("train_a-0-of-1.parquet train_b-0-of-1.parquet", r"such as '.*train_a-\*-of-1\*.parquet'"),
        ("rows.jsonl rows.parquet", "a file in two formats"),
        ("README.md photo.png", "holds no file"),
    ],
)
def test_an_ambiguous_folder_is_refused(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        texts(folder_of(tmp_path, names.split()))


@pytest.mark.parametrize(
    "names",
    [
        "devset.jsonl testset.jsonl trainset.jsonl",
        "testData.jsonl trainData.jsonl",
        "data.jsonl holdout.jsonl",
        "train.jsonl train_small.jsonl",
        "train_1k.jsonl train_10k.jsonl",
        "rows_v1.jsonl rows_v2.jsonl",
        "train-0-of-1.parquet train-0-of-2.parquet",
        "fit/0.jsonl holdout/0.jsonl",
        "use=fit/part-0.parquet use=holdout/part-0.parquet",
    ],
)
def test_unlike_names_are_refused_and_both_ways_forward_work(tmp_path, names):
    with pytest.raises(InputError, match="do not show that they are one set") as refusal:
        texts(folder_of(tmp_path, names.split()))
    one, whole = map(Path, re.findall(r"'(.+?)'", str(refusal.value)))
    first = next((name for name in names.split() if "train" in name), names.split()[0])
    assert (texts(one), texts(whole)) == ([first], names.split())


def test_the_files_that_were_read_are_named(tmp_path, capsys):
    data = folder_of(tmp_path / "data", ["train-1.jsonl", "train-2.jsonl", "test.jsonl"])
    describe_file(data, {}, answer := tmp_path / "answer.json")
    assert "Read: train-1.jsonl, train-2.jsonl.\n" in capsys.readouterr().out
    assert json.loads(answer.read_text())["files"] == [f"{data}/train-{n}.jsonl" for n in "12"]


def test_a_pattern_chooses_a_split(tmp_path):
    folder_of(tmp_path, names := ["test-0-of-2.parquet", "test-1-of-2.parquet", "train.parquet"])
    assert texts(tmp_path / "test-*") == names[:2]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("2.jsonl", b'{"text": "a"}\n{', ", line 2: not JSON"),
        ("2.jsonl.zst", b"\x28\xb5\x2f\xfd", ": this is compressed with zstd"),
        ("2.arrow", b"\xff\xff\xff\xff\x10\0\0\0cut", ": not readable as Arrow"),
    ],
)
def test_a_broken_shard_is_named(tmp_path, name, content, message):
    (folder_of(tmp_path, ["1.jsonl"]) / name).write_bytes(content)
    with pytest.raises(InputError, match=name + message):
        texts(tmp_path)


def test_a_saved_dataset(tmp_path):
    datasets = pytest.importorskip("datasets")
    train, test = (datasets.Dataset.from_dict({"text": list(each)}) for each in ("abc", "z"))
    datasets.DatasetDict(test=test, train=train).save_to_disk(tmp_path, num_shards={"train": 2})
    folder_of(tmp_path, ["train/cache-1f.arrow"])
    assert (texts(tmp_path), texts(tmp_path / "test")) == (list("abc"), ["z"])


@pytest.mark.skipif(not hasattr(pa, "json_"), reason="this pyarrow has no JSON type")
def test_a_column_of_the_json_type_is_decoded(tmp_path):
    pq.write_table(pa.table({"text": pa.array(['"a"'], pa.json_())}), tmp_path / "a.parquet")
    assert texts(tmp_path) == ["a"]


def test_the_digest_covers_each_shard_that_is_read(tmp_path):
    def digest():
        return read_corpus(tmp_path, Columns(), 1, 8).sha256

    folder_of(tmp_path, ["train-0.jsonl", "train-1.jsonl"])
    first = digest()
    folder_of(tmp_path, ["README.md", "test.jsonl"])
    assert digest() == first
    (tmp_path / "train-1.jsonl").write_text('{"text": "edited"}')
    edited = digest()
    folder_of(tmp_path, ["train-2.jsonl"])
    assert len({first, edited, digest()}) == 3


@pytest.mark.parametrize("name", ["answer.json", "stats.json"])
def test_an_answer_in_the_folder_is_no_shard(tmp_path, name):
    folder_of(tmp_path, ["1.json", "2.jsonl"])
    (answer := tmp_path / name).touch()  # as mktemp leaves it
    for _ in range(2):
        describe_file(tmp_path, {}, answer)
        assert json.loads(answer.read_text())["rows"] == 2


@pytest.mark.parametrize("name", ["train.jsonl", "test.jsonl"])
def test_the_answer_does_not_replace_a_shard(tmp_path, name):
    folder_of(tmp_path, ["train.jsonl", "test.jsonl"])
    with pytest.raises(InputError, match="is not an earlier answer"):
        describe_file(tmp_path, {}, tmp_path / name)
    assert texts(tmp_path / name) == [name]
