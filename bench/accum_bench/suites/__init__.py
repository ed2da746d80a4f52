"""What to measure: the built-in suite files, and the code that reads one."""
