"""Tiny transformers-style models, batches for them, and losses written the plain way."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn


@dataclass(frozen=True)
class Architecture:
    vocabulary: int = 13
    width: int = 8
    blocks: tuple[str, ...] = ("attention", "mlp")
    bias: bool = True
    tied: bool = False
    padding_idx: int | None = None
    frozen: str | None = None
    unused_layer: bool = False


class Attention(nn.Module):
    def __init__(self, width, bias):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.query, self.key, self.value = (nn.Linear(width, width, bias) for _ in range(3))

    def forward(self, hidden, allowed):
        normed = self.norm(hidden)
        scores = self.query(normed) @ self.key(normed).mT / hidden.shape[-1] ** 0.5
        return hidden + scores.masked_fill(~allowed, -torch.inf).softmax(-1) @ self.value(normed)


class Mlp(nn.Module):
    def __init__(self, width, bias):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width, bias), nn.Linear(2 * width, width, bias)

    def forward(self, hidden, allowed):
        return hidden + self.down(F.gelu(self.up(hidden)))


class ToyLM(nn.Module):
    def __init__(self, architecture=None):
        super().__init__()
        spec = architecture or Architecture()
        self.embedding = nn.Embedding(spec.vocabulary, spec.width, spec.padding_idx)
        self.positions = nn.Embedding(512, spec.width)
        self.register_buffer("direction", torch.randn(spec.width))
        kinds = {"attention": Attention, "mlp": Mlp}
        self.blocks = nn.ModuleList(kinds[kind](spec.width, spec.bias) for kind in spec.blocks)
        self.lm_head = nn.Linear(spec.width, spec.vocabulary, spec.bias)
        for table in (self.embedding, self.positions):
            nn.init.normal_(table.weight, std=0.4)
        if spec.tied:
            self.lm_head.weight = self.embedding.weight
        if spec.frozen:
            self.get_submodule(spec.frozen).requires_grad_(False)
        if spec.unused_layer:
            self.spare = nn.Linear(2, 2)

    def hidden(self, input_ids, attention_mask, noise):
        columns = torch.arange(input_ids.shape[1], device=input_ids.device)
        hidden = self.embedding(input_ids) + self.positions(columns)
        hidden = hidden + noise[..., None] * self.direction
        earlier = (columns[None] <= columns[:, None]) & attention_mask.bool()[:, None]
        allowed = earlier | (columns[None] == columns[:, None])
        for block in self.blocks:
            hidden = block(hidden, allowed)
        return hidden

    def forward(self, input_ids, attention_mask, noise):
        return {"logits": self.lm_head(self.hidden(input_ids, attention_mask, noise))}


def make_batch(rows, vocabulary=13, *, left_padded=False, seed=0, device="cpu"):
    """`rows` holds one string a row: "t" for a token that is a target, "." for one that is not."""
    generator = torch.Generator().manual_seed(seed)
    width = max(map(len, rows))
    padded = [row.rjust(width) if left_padded else row.ljust(width) for row in rows]
    input_ids = torch.randint(vocabulary, (len(rows), width), generator=generator)
    is_target = torch.tensor([[mark == "t" for mark in row] for row in padded])
    batch = {
        "input_ids": input_ids,
        "attention_mask": torch.tensor([[int(mark != " ") for mark in row] for row in padded]),
        "labels": input_ids.masked_fill(~is_target, -100),
        # So that no two rows have the same gradient by chance.
        "noise": torch.randn(len(rows), width, generator=generator),
    }
    return {name: value.to(device) for name, value in batch.items()}


RAGGED = ["..tttttttt", ".t", "...ttt", "....", ".tttttt", "..tt", "t.t.t"]


def inputs_of(batch):
    return {name: value for name, value in batch.items() if name != "labels"}


def shifted(model, batch):
    """Logits and targets, one row a position."""
    logits = model(**inputs_of(batch))["logits"][:, :-1].flatten(0, 1)
    wide = torch.promote_types(logits.dtype, torch.float32)
    return logits.to(wide), batch["labels"][:, 1:].flatten()


def mean_cross_entropy(model, batch, class_weights=None):
    """The full-batch loss that the oracle is given: torch's own mean, with no count of ours."""
    logits, targets = shifted(model, batch)
    if (targets == -100).all():
        return 0 * logits.sum()
    weight = None if class_weights is None else class_weights.to(logits.dtype)
    return F.cross_entropy(logits, targets, weight=weight)
