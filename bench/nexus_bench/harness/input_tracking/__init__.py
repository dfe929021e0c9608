"""Tracking of the files and environment variables that plug-ins read, for cache invalidation."""
