"""What the strategies share: counts, weights, ranks and the ways to call a strategy."""
