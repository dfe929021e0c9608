"""Inspection and preparation of models, data and plug-in code before a run starts."""
