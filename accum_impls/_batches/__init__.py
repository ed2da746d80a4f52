"""Rows out of nested batches, and where to cut them."""
