"""accum-bench data: how a file is read, and what its lengths mean for accumulation."""
