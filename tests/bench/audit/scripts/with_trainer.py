"""transformers' Trainer, or TRL's, on a tiny model that is built from a config."""

import torch
import transformers
from common import DEVICE, MICRO_BATCH, VOCABULARY, WORDS, K, collate, mended, token_rows
from tokenizers import Tokenizer, models

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
OPTIONS = {
    "output_dir": "out",
    "per_device_train_batch_size": MICRO_BATCH,
    "gradient_accumulation_steps": K,
    "use_cpu": DEVICE == "cpu",
    "bf16": "bf16" in WORDS,
    "warmup_steps": 2,
    "save_steps": 1,
    "ddp_backend": "gloo" if "ranks" in WORDS else None,
}
words = {str(number): number for number in range(VOCABULARY)}
tokenizer = transformers.PreTrainedTokenizerFast(
    tokenizer_object=Tokenizer(models.WordLevel(words, "2")),
    pad_token="0",
    mask_token="1",
    eos_token="2",
)
rows = [{"input_ids": row.tolist()} for row in token_rows()]
collator = lambda rows: collate([row["input_ids"] for row in rows])  # noqa: E731

if "bert" in WORDS:
    model = transformers.BertForSequenceClassification(
        transformers.BertConfig(**SIZES, intermediate_size=16)
    )
    rows = [row | {"label": row["input_ids"][0] % 2} for row in rows]
    collator = transformers.DataCollatorWithPadding(tokenizer)
elif "mlm" in WORDS:
    model = transformers.BertForMaskedLM(transformers.BertConfig(**SIZES, intermediate_size=16))
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.4)
elif "gpt2" in WORDS:
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES))
elif "mixtral" in WORDS:
    config = transformers.MixtralConfig(
        **SIZES, intermediate_size=16, num_key_value_heads=2, output_router_logits=True
    )
    model = transformers.MixtralForCausalLM(config)
else:
    config = transformers.LlamaConfig(**SIZES, intermediate_size=16, attention_dropout=0.1)
    model = transformers.LlamaForCausalLM(config)
if "saved" in WORDS:
    model.to(torch.bfloat16).save_pretrained("start")
    model = type(model).from_pretrained("start", dtype=torch.bfloat16)
if "lora" in WORDS:
    import peft

    lora = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], lora_dropout=0.1
    )
    model = peft.get_peft_model(model, lora)

if "trl" in WORDS:
    import datasets
    import trl

    class OwnMean(trl.SFTTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs).loss

    kind = OwnMean if "own_mean" in WORDS else trl.SFTTrainer
    data = datasets.Dataset.from_list(rows)
    trainer = kind(model, trl.SFTConfig(**OPTIONS), train_dataset=data, processing_class=tokenizer)
else:

    def summed_over_count(outputs, labels, num_items_in_batch):
        summed = torch.nn.functional.cross_entropy(outputs.logits, labels, reduction="sum")
        return summed / num_items_in_batch

    arguments, own = transformers.TrainingArguments(**OPTIONS), "own_loss" in WORDS
    if "several_gpus" in WORDS:
        arguments._n_gpu = 4  # what it sets where four are visible
    loss = summed_over_count if own else None
    trainer = transformers.Trainer(model, arguments, collator, rows, compute_loss_func=loss)
mended(trainer).train()
