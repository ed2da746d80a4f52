"""From the files that people have to rows of tokens."""
