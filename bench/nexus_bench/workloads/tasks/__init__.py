"""The tasks, one per file. `nexus_bench.techniques.tasks` registers them."""
