"""The report of a run, drawn from its results.jsonl alone."""
