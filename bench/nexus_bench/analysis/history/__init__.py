"""Finds the lasting changes in the results of a range of commits."""
