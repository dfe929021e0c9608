"""Parses a YAML matrix into validated cells. Every error names the file and the line."""
