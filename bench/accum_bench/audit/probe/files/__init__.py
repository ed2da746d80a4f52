"""Keeps the script's writes and uploads away from the user's files and accounts."""
