"""Measures the verifier itself: its false alarms, what it catches, and what it names."""
