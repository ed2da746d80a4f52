"""accum-bench peers: the frameworks beside our strategies, in one process each."""
