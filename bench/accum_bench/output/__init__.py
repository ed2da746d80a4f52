"""Where an answer goes: the terminal, a JSON file or a folder of results."""
