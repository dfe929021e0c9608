"""Dataset interfaces, batching, the built-in datasets and dataset plug-ins."""
