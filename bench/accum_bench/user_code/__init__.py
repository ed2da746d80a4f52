"""Loads a user's strategy or workload, and notes the files that it reads."""
