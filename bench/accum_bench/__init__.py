"""The accum-bench command. It offers no Python interface."""
