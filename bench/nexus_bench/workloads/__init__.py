"""The models, datasets and tasks that the suite trains."""
