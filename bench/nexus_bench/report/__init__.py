"""Builds a format-independent document from a study or a gate result, and exports it."""
