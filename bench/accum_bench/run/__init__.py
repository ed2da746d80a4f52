"""accum-bench run: verifies and measures strategies under torchrun."""
