"""Copies of the user's model for a check to run: in float64, without dropout, at other weights."""
