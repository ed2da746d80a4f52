"""The built-in model: a Llama-shaped decoder in plain torch, with transformers' call signature."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accum_bench.suites.suite import BuiltinModel


class Transformer(nn.Module):
    def __init__(self, shape: BuiltinModel) -> None:
        super().__init__()
        self.head_width = shape.width // shape.heads
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        self.blocks = nn.ModuleList(_Block(shape) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.width, eps=1e-6)
        self.lm_head = nn.Linear(shape.width, shape.vocabulary, bias=False)
        self.lm_head.weight = self.embedding.weight
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02)

    def get_output_embeddings(self) -> nn.Linear:
        return self.lm_head

    def hidden(
        self, input_ids: Tensor, positions: Tensor | None = None, row_mask: Any = None
    ) -> Tensor:
        """Rows are padded on the right, where causal attention hides the padding with no mask."""
        hidden = self.embedding(input_ids)
        if positions is None:
            positions = torch.arange(input_ids.shape[1], device=hidden.device)[None]
        speeds = 1e4 ** -(
            torch.arange(0, self.head_width, 2, device=hidden.device) / self.head_width
        )
        angles = positions[:, None, :, None] * speeds
        cos, sin = angles.cos(), angles.sin()
        for block in self.blocks:
            hidden = block(hidden, cos, sin, row_mask)
        return self.norm(hidden)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        position_ids: Tensor | None = None,
        row_mask: Any = None,
    ) -> dict[str, Tensor]:
        """causal_lm() passes `row_mask` with a pack."""
        logits = self.lm_head(self.hidden(input_ids, position_ids, row_mask))
        if labels is None:
            return {"logits": logits}
        targets = F.pad(labels[:, 1:], (0, 1), value=-100)  # slicing the logits would copy them
        loss = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
        return {"loss": loss, "logits": logits}


class _Block(nn.Module):
    def __init__(self, shape: BuiltinModel) -> None:
        super().__init__()
        self.heads = shape.heads
        self.attention_norm = nn.RMSNorm(shape.width, eps=1e-6)
        self.query_key_value = nn.Linear(shape.width, 3 * shape.width, bias=False)
        self.output = nn.Linear(shape.width, shape.width, bias=False)
        self.mlp_norm = nn.RMSNorm(shape.width, eps=1e-6)
        self.gate_up = nn.Linear(shape.width, 2 * shape.mlp_width, bias=False)
        self.down = nn.Linear(shape.mlp_width, shape.width, bias=False)

    def forward(self, hidden: Tensor, cos: Tensor, sin: Tensor, row_mask: Any) -> Tensor:
        projected = self.query_key_value(self.attention_norm(hidden))
        query, key, value = projected.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(
            _rotate(query, cos, sin), _rotate(key, cos, sin), value, row_mask, is_causal=True
        )
        hidden = hidden + self.output(attended.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.mlp_norm(hidden)).chunk(2, dim=-1)
        return hidden + self.down(F.silu(gate) * up)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    rotated = torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)
    return rotated.to(heads.dtype)
