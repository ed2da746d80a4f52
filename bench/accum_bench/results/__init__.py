"""What is stored in results.jsonl, what it rests on, and the statistics taken from it."""
