"""Plans the missing runs, executes each in its own processes, and stores the results."""
