"""A workload as a rank holds it: a model, rows and an objective."""
