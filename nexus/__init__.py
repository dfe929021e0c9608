"""Training techniques for PyTorch. Everything public is under `nexus.training`."""

__version__ = "0.2.0"
