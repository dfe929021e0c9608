"""Determines which runs a matrix still needs, and their order."""
