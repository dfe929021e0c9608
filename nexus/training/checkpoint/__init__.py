"""Distributed checkpoints: saving, resuming and resharding the full training state."""
