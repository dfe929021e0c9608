"""Data files: discovery, splits, tokenization, caching and sequence packing."""
