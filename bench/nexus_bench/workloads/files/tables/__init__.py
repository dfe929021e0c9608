"""Streaming readers for JSON, CSV, Parquet and Arrow tables."""
