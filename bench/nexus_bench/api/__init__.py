"""The Python API, which `nexus_bench` exports and the command line calls."""
