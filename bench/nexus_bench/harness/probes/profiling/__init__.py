"""Records steps with torch's profiler, and reduces its trace to phases and operators."""
