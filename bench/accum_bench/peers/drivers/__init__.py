"""One timed epoch under each framework. Each is imported when used."""
