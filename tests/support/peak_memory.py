"""Measures the peak of the CPU allocator during a call."""

from itertools import accumulate

from nexus_bench.harness._torch import record_allocations


def measure_peak(call):
    """Return the result of `call()`, and the most bytes that it had allocated at once."""
    with record_allocations() as sizes:
        result = call()
    return result, max(accumulate(sizes))
