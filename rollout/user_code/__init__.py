"""Finds, checks and imports the user's code that a config names, and tracks what it reads."""
