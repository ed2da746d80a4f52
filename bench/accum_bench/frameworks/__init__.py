"""The survey's frameworks, each driven as its own guide says, and imported only when used.

harness.py and one driver are pasted into each stand-alone script, so they import nothing else of
ours.
"""
