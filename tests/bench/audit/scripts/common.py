"""Each script is called as `script.py MICRO_BATCH ACCUM_STEPS [WORD...]`; the words vary it."""

import sys
from itertools import islice

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

MICRO_BATCH, K, WORDS = int(sys.argv[1]), int(sys.argv[2]), set(sys.argv[3:])
DEVICE = "cuda" if "cuda" in WORDS else "cpu"
VOCABULARY = 40


def token_rows(count=96):
    generator = torch.Generator().manual_seed(1)
    lengths = torch.randint(3, 20, (count,), generator=generator).tolist()
    lengths = [12] * count if "equal" in WORDS else lengths
    return [torch.randint(3, VOCABULARY, (each,), generator=generator) for each in lengths]


def collate(rows):
    ids = pad_sequence([torch.as_tensor(each) for each in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": ids != 0, "labels": ids.where(ids != 0, -100)}


def windows(batches):
    batches = iter(batches)
    while window := list(islice(batches, K)):
        yield window


def targets_in(batch):
    return (batch["labels"][:, 1:] != -100).sum()


class LanguageModel(nn.Module):
    """Returns the loss's sum."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 16)
        self.block = nn.TransformerEncoderLayer(16, 2, 24, 0.2, "gelu", batch_first=True)
        self.head = nn.Linear(16, VOCABULARY)

    def forward(self, input_ids, attention_mask, labels):
        hidden = self.block(self.embedding(input_ids), src_key_padding_mask=~attention_mask)
        logits, labels = self.head(hidden)[:, :-1], labels[:, 1:]
        if "by_hand" in WORDS:
            chosen = logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0]
            return -(chosen * (labels != -100)).sum()
        return nn.functional.cross_entropy(logits.transpose(1, 2), labels, reduction="sum")


def mended(trainer):
    if "make_exact" in WORDS:
        import accum_impls

        accum_impls.make_exact(trainer)
    return trainer
