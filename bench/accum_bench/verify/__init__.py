"""accum-bench verify: checks a named strategy on generated cases."""
