"""Finds the fastest exact split of a batch that fits in a given memory."""
