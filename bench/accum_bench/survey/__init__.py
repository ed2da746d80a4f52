"""Which frameworks get accumulation right, for which models."""
