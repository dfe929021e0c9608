"""Activation checkpointing: its policies, its planner, and the verified recomputation."""
