"""A loss's terms, counts and weights, read off its autograd graph.

The audit's probe gets a copy of this package, so its imports are relative.
"""
