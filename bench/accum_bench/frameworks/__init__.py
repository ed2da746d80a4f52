"""One epoch under each framework, driven as its own guide says. Each is imported when used."""
