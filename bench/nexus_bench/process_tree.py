"""Ends a process together with the processes that it started."""

from contextlib import suppress

import psutil


def kill_process_tree(root: psutil.Process) -> None:
    """Kill the descendants of `root`, including those in other sessions, and then `root`."""
    with suppress(psutil.NoSuchProcess):
        for process in (*root.children(recursive=True), root):
            with suppress(psutil.NoSuchProcess):
                process.kill()
