"""The stored formats, which the runner writes and the analysis reads.

A result directory holds one record per finished run, and a manifest that maps cells to records.
Settings are stored as plain JSON, so a directory can be read without the plug-ins that produced it.
Field names are stored keys, and must not be renamed.
"""
