"""The export process, which writes one result directory to one tracker.

It sends `runner.tracking` the number of runs written so far after each step, or an error message.
"""

import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from pkgutil import resolve_name

import psutil
from filelock import FileLock

from nexus_bench.errors import InputError
from nexus_bench.process_tree import kill_process_tree
from nexus_bench.report.trackers.runs import RunWriter, load_tracked_sweep
from nexus_bench.spec.trackers import TRACKERS
from nexus_bench.workloads.cache import get_cache_directory


def export_directory(
    tracker: str, directory: Path, output_directory: Path, parent: Connection
) -> None:
    sweep = load_tracked_sweep(directory)
    parent.send(0)
    if not sweep.runs:
        return
    writer_class: type[RunWriter] = resolve_name(TRACKERS[tracker].target)
    parent.send(0)
    # Two concurrent exports would both find a run missing, and both create it.
    with FileLock(get_cache_directory() / "exports" / f"{tracker}-{sweep.id}.lock"):
        writer = writer_class(sweep, output_directory)
        for run_count, run in enumerate(sweep.runs, start=1):
            writer.write_run(run)
            parent.send(run_count)


def _exit_with_parent(parent: Connection) -> None:
    parent.poll(None)  # the parent sends nothing, so this returns when it has exited
    kill_process_tree(psutil.Process())


def main(tracker: str, directory: str, output_directory: str, descriptor: str) -> None:
    parent = Connection(int(descriptor))
    threading.Thread(target=_exit_with_parent, args=[parent], daemon=True).start()
    try:
        export_directory(tracker, Path(directory), Path(output_directory), parent)
    except InputError as error:
        parent.send(str(error))
    except Exception as error:
        parent.send(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
