"""The heads of transformers' models, in words. The survey's worker can import this too."""

from accum_bench.data.heads import CAUSAL_LM, MASKED_LM, SEQ2SEQ, SEQUENCE, TOKEN

# Each head's auto class, and the part of its mapping's name between MODEL_FOR_ and _MAPPING_NAMES.
HEADS = {
    SEQ2SEQ: ("AutoModelForSeq2SeqLM", "SEQ_TO_SEQ_CAUSAL_LM"),
    CAUSAL_LM: ("AutoModelForCausalLM", "CAUSAL_LM"),
    SEQUENCE: ("AutoModelForSequenceClassification", "SEQUENCE_CLASSIFICATION"),
    TOKEN: ("AutoModelForTokenClassification", "TOKEN_CLASSIFICATION"),
    MASKED_LM: ("AutoModelForMaskedLM", "MASKED_LM"),
    "question-answering": ("AutoModelForQuestionAnswering", "QUESTION_ANSWERING"),
    "image-classification": ("AutoModelForImageClassification", "IMAGE_CLASSIFICATION"),
}

# The head that one of these model types has if it is named alone.
DEFAULT_MODELS = {
    "llama": CAUSAL_LM,
    "gpt2": CAUSAL_LM,
    "mixtral": CAUSAL_LM,
    "t5": SEQ2SEQ,
    "bert": SEQUENCE,
    "distilbert": TOKEN,
    "roberta": MASKED_LM,
    "vit": "image-classification",
}


def objective_lines(head: str) -> list[str]:
    """The objective of runtime/heads.py, as lines to copy. They need Objective imported."""
    count = 'len(batch["labels"])' if head == SEQUENCE else '(batch["labels"] != -100).sum()'
    return [
        f"count = lambda batch: {count}",
        "objective = Objective(lambda model, batch: model(**batch).loss * count(batch), count)",
    ]
