"""Judges a gradient against the full batch in float64. It imports nothing from the strategies."""

__all__: list[str] = []
