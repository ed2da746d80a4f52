"""Three exact steps of a Llama with random weights: it takes SIZE DEVICE MICRO_BATCH K."""

import sys

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

# Vocabulary, width, MLP width, layers and heads.
SIZES = {
    "1M": (4096, 128, 256, 2, 4),
    "135M": (49152, 576, 1344, 30, 9),
    "7B": (32000, 4096, 11008, 32, 32),
}

size, device, micro_batch, k = *sys.argv[1:3], int(sys.argv[3]), int(sys.argv[4])
torch.manual_seed(0)
config = transformers.LlamaConfig(
    vocab_size=SIZES[size][0],
    hidden_size=SIZES[size][1],
    intermediate_size=SIZES[size][2],
    num_hidden_layers=SIZES[size][3],
    num_attention_heads=SIZES[size][4],
    tie_word_embeddings=size != "7B",
)
rows = [torch.randint(1, config.vocab_size, (each,)) for each in torch.randint(16, 64, (48,))]
with torch.device(device):
    model = transformers.LlamaForCausalLM(config)
optimizer = torch.optim.SGD(model.parameters(), 1e-3)

for step in range(3):
    window = rows[step * micro_batch * k :][: micro_batch * k]
    targets = sum(len(row) - 1 for row in window)
    for start in range(0, len(window), micro_batch):
        ids = pad_sequence(window[start : start + micro_batch], batch_first=True).to(device)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            labels = ids.where(ids != 0, -100)
            model(ids, labels=labels, num_items_in_batch=targets).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    optimizer.zero_grad()
