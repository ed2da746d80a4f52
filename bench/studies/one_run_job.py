"""A job on a Llama of 135M parameters that makes a step for each line it reads, and times it."""

import contextlib
import json
import resource
import sys
import time

import torch
import transformers

from accum_impls import verify

K, ROWS, TOKENS = 4, 2, 64

if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1344,
        num_hidden_layers=30,
        num_attention_heads=9,
        tie_word_embeddings=True,
    )
    model = transformers.LlamaForCausalLM(config).to(device := sys.argv[2])
    # The processor's time, unlike the clock's, leaves out whatever else the machine runs.
    clock = time.process_time if device == "cpu" else time.perf_counter
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    print(flush=True)
    with verify.watch() if sys.argv[1] == "watched" else contextlib.nullcontext() as watched:
        for _ in sys.stdin:
            ids = torch.randint(config.vocab_size, (K, ROWS, TOKENS), device=device)
            labels = ids.where(torch.rand(ids.shape, device=device) < 0.8, -100)
            started, count = clock(), (labels[..., 1:] != -100).sum()
            for own_ids, own_labels in zip(ids, labels, strict=True):
                model(own_ids, labels=own_labels, num_items_in_batch=count).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
            last = model.lm_head.weight[0, 0].item()  # which waits for a GPU
            step = {"seconds": clock() - started, "weight": last}
            step["resident"] = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            print(
                json.dumps(
                    step | {"verdict": None if watched is None else watched.verdict.verdict}
                ),
                flush=True,
            )
