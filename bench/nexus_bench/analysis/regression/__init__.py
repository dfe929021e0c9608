"""The regression gate, which compares the results of a BASE and a NEW revision."""
