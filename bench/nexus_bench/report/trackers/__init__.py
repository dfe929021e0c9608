"""Writes a result directory to experiment trackers. Only an export process imports a client."""
