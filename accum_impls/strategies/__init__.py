"""One short loop a file. They are separate on purpose: read, diff and copy them."""
