"""`nexus-bench history`: measures a range of commits."""
