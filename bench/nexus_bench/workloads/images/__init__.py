"""Image classification data: a directory of class directories. No module imports torch."""
