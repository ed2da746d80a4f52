"""The objective of a transformers-style causal language model."""

from accum_impls._lm.objective import causal_lm

__all__ = ["causal_lm"]
