"""Adapters that run a recipe's training step inside the loop of another library, the host."""
