"""Rows for the heads that are no causal language model: classes, tags, masks and pairs."""

CAUSAL_LM = "causal-lm"
SEQUENCE = "sequence-classification"
TOKEN = "token-classification"
MASKED_LM = "masked-lm"
SEQ2SEQ = "seq2seq-lm"

TEXT_HEADS = (CAUSAL_LM, SEQUENCE, TOKEN, MASKED_LM, SEQ2SEQ)
CLASSIFIERS = (SEQUENCE, TOKEN)
