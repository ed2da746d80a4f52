"""The small models and batches that `check_strategy` and `accum-bench verify` make up."""
