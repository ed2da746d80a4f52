"""Models with their text."""
