"""Tracks what a result depends on, to decide whether a stored result can be reused."""
