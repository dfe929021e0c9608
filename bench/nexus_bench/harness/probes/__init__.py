"""The probes: memory, throughput, communication and convergence, and the instruments they use."""
