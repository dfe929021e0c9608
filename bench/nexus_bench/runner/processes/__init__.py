"""Starts and supervises worker processes through a fork server."""
