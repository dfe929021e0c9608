"""The search for one recommended recipe. `search` runs the four stages, each in its own module."""
