"""Estimates of memory, FLOPs and communication, traced on fake tensors."""
