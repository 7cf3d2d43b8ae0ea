"""Finds all that a call reads, and checks before each replay that it is unchanged."""
