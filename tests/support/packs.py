import torch

from accum_bench.data.collate import collate
from accum_bench.data.rows import Row

LENGTHS = [17, 3, 9, 12, 1, 6, 20, 5]


def rows_of(lengths=LENGTHS):
    """The first third of each is a prompt."""
    draw = torch.Generator().manual_seed(0)
    return [Row(torch.randint(3, 200, (n,), generator=draw).tolist(), n // 3) for n in lengths]


def padded(lengths=LENGTHS, side="right"):
    batch = collate(rows_of(lengths))
    if side == "left":
        for row, length in enumerate(lengths):
            for field in batch.values():
                field[row] = field[row].roll(-length)
    return plainly_padded(batch)


def plainly_padded(batch):
    """With one id on the padding, and no target that padding would predict."""
    mask = batch["attention_mask"]
    follows_padding = torch.nn.functional.pad(mask[:, :-1] == 0, (1, 0))
    labels = batch["labels"].masked_fill(follows_padding, -100)
    return batch | {"input_ids": batch["input_ids"] * mask, "labels": labels}
