"""Starting, watching and ending child processes, on one machine or several."""
