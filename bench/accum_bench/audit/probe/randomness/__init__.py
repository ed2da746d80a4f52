"""Gives both runs the same rows and the same random numbers."""
