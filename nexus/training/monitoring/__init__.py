"""Training health checks, on-demand diagnostics, and rollback after loss spikes."""
