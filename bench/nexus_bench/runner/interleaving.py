"""Interleaves the timed runs of two sweeps, so that the machine's speed affects both equally.

A shared CPU changes speed by tens of percent within a second, which is less than a timed run lasts.
So two such runs proceed in lockstep: both stay alive, and they alternate after each sample. Other
runs, such as those on a GPU, alternate as whole processes.
"""

from collections.abc import Iterator
from enum import Enum


class SweepEvent(Enum):
    """Why a sweep yields. The values are the messages of a follower, and must not change."""

    RUN_FINISHED = b"turn"
    RUN_PAUSED = b"pause"


def interleave_sweeps(*sweeps: Iterator[SweepEvent]) -> None:
    """Advance `sweeps` in rotation to their ends. None starts a run while another's is paused."""
    unfinished = list(sweeps)
    while unfinished:
        running = list(unfinished)
        while running:
            for sweep in list(running):
                event = next(sweep, None)
                if event is not SweepEvent.RUN_PAUSED:
                    running.remove(sweep)
                if event is None:
                    unfinished.remove(sweep)
