"""The hyperparameter search behind the `tune` key."""
