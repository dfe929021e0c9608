"""Triton kernels. Triton is optional, so these modules are imported on first use."""
