"""A tiny transformers-style language model, and batches for it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accum_impls._objective import IGNORE_INDEX

Batch = dict[str, Tensor]

LONGEST_ROW = 512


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
    def __init__(self, width: int, bias: bool) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.query, self.key, self.value = (nn.Linear(width, width, bias) for _ in range(3))

    def forward(self, hidden: Tensor, allowed: Tensor) -> Tensor:
        normed = self.norm(hidden)
        scores = self.query(normed) @ self.key(normed).mT / hidden.shape[-1] ** 0.5
        return hidden + scores.masked_fill(~allowed, -torch.inf).softmax(-1) @ self.value(normed)


class Mlp(nn.Module):
    def __init__(self, width: int, bias: bool) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width, bias), nn.Linear(2 * width, width, bias)

    def forward(self, hidden: Tensor, allowed: Tensor) -> Tensor:
        return hidden + self.down(F.gelu(self.up(hidden)))


class ReluMlp(Mlp):
    """Its kink can make correct code miss a tolerance."""

    def forward(self, hidden: Tensor, allowed: Tensor) -> Tensor:
        return hidden + self.down(F.relu(self.up(hidden)))


BLOCKS = {"attention": Attention, "mlp": Mlp, "relu": ReluMlp}


class ToyLM(nn.Module):
    direction: Tensor

    def __init__(self, architecture: Architecture | None = None) -> None:
        super().__init__()
        spec = architecture or Architecture()
        self.embedding = nn.Embedding(spec.vocabulary, spec.width, spec.padding_idx)
        self.positions = nn.Embedding(LONGEST_ROW, spec.width)
        self.register_buffer("direction", torch.randn(spec.width))
        self.blocks = nn.ModuleList(BLOCKS[kind](spec.width, spec.bias) for kind in spec.blocks)
        self.lm_head = nn.Linear(spec.width, spec.vocabulary, spec.bias)
        for table in (self.embedding, self.positions):
            nn.init.normal_(table.weight, std=0.4)
        if spec.tied:
            self.lm_head.weight = self.embedding.weight
        if spec.frozen:
            self.get_submodule(spec.frozen).requires_grad_(False)
        if spec.unused_layer:
            self.spare = nn.Linear(2, 2)

    def hidden(self, input_ids: Tensor, attention_mask: Tensor, noise: Tensor) -> Tensor:
        columns = torch.arange(input_ids.shape[1], device=input_ids.device)
        hidden = self.embedding(input_ids) + self.positions(columns)
        hidden = hidden + noise[..., None] * self.direction
        if not self.blocks:
            return hidden
        earlier = (columns[None] <= columns[:, None]) & attention_mask.bool()[:, None]
        allowed = earlier | (columns[None] == columns[:, None])
        for block in self.blocks:
            hidden = block(hidden, allowed)
        return hidden

    def forward(self, input_ids: Tensor, attention_mask: Tensor, noise: Tensor) -> Batch:
        return {"logits": self.lm_head(self.hidden(input_ids, attention_mask, noise))}


def make_batch(
    rows: Sequence[str],
    vocabulary: int = 13,
    *,
    left_padded: bool = False,
    repeats: int = 1,
    seed: int = 0,
    device: torch.device | str = "cpu",
) -> Batch:
    """`rows` holds one string a row: "t" for a token with a label, "." for one without.

    Each is there `repeats` times, with other tokens.
    """
    generator = torch.Generator().manual_seed(seed)
    width = max(map(len, rows))
    padded = [row.rjust(width) if left_padded else row.ljust(width) for row in rows]
    input_ids = torch.randint(vocabulary, (len(rows) * repeats, width), generator=generator)
    marks = torch.tensor([list(row.encode()) for row in padded]).repeat_interleave(repeats, 0)
    has_label = marks == ord("t")
    batch = {
        "input_ids": input_ids,
        "attention_mask": (marks != ord(" ")).long(),
        "labels": input_ids.masked_fill(~has_label, IGNORE_INDEX),
        # So that no two rows have the same gradient by chance.
        "noise": torch.randn(input_ids.shape, generator=generator),
    }
    batch["noise"] *= batch["attention_mask"]
    return {name: value.to(device) for name, value in batch.items()}
