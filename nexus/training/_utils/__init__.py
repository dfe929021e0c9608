"""Helpers that several features share. They import no other part of `nexus.training`."""
