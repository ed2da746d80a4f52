"""Trains a small GPT-2 with Trainer on the text of Python's help. It downloads nothing.

Its gradient accumulation is wrong, although it has no code of its own for that. docs/tutorial.md
finds the fault and mends it.
"""

import argparse
import math
from pydoc_data.topics import topics

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser()
parser.add_argument("--bs", type=int, default=8, help="rows in a micro-batch")
parser.add_argument("--ga", type=int, default=4, help="micro-batches in a step")
parser.add_argument("--rows", type=int, default=1000, help="paragraphs to train on")
options = parser.parse_args()

paragraphs = [part.split()[:128] for text in topics.values() for part in text.split("\n\n")]
paragraphs = [words for words in paragraphs if len(words) > 1][: options.rows]
vocabulary = {word: n for n, word in enumerate(sorted(set().union(*paragraphs)), 1)}
dataset = [torch.tensor([vocabulary[word] for word in words]) for words in paragraphs]
print(f"{len(dataset)} rows. Guessing each word gives a loss of {math.log(len(vocabulary)):.2f}.")


def collate(rows):
    ids = pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "attention_mask": ids > 0, "labels": ids.where(ids > 0, -100)}


set_seed(0)
sizes = {"vocab_size": len(vocabulary) + 1, "n_embd": 64, "n_layer": 2, "n_head": 2}
model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=None, eos_token_id=None))
args = TrainingArguments(
    per_device_train_batch_size=options.bs,
    gradient_accumulation_steps=options.ga,
    learning_rate=3e-3,
    num_train_epochs=1,
    logging_first_step=True,
    logging_steps=16,
    save_strategy="no",
    output_dir="results/finetune",
    disable_tqdm=True,
)
trainer = Trainer(model, args, data_collator=collate, train_dataset=dataset)
trainer.train()
