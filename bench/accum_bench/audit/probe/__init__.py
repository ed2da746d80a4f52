"""Runs inside the user's script, under another name and perhaps another Python.

So it imports only the standard library and torch, and its own modules by relative names.
"""
