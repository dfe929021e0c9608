"""Renders conversations with a chat template, and derives their loss masks."""
