"""Checks an unmodified training script by running it twice with a probe inside."""
