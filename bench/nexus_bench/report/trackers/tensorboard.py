"""Writes each run as one event file in `tensorboard/SWEEP/RUN`, and replaces it if it changes.

TensorBoard's own writers append, so a kill would leave part of a run, and they put the host name in
the file's name.
"""

import io
import re
from collections.abc import Iterator
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from nexus_bench.records.io import write_atomically
from nexus_bench.report.trackers.runs import TrackedRun, TrackedSweep

_FILE_PREFIX = "events.out.tfevents."
_MAX_STEM_BYTES = 220  # file systems allow 255


class TensorBoardWriter:
    def __init__(self, sweep: TrackedSweep, output_directory: Path) -> None:
        name = _format_directory_name(sweep.name.removesuffix(sweep.id), sweep.id)
        self._directory = output_directory / "tensorboard" / name

    def write_run(self, run: TrackedRun) -> None:
        directory = self._directory / _format_directory_name(run.name, run.id)
        if previous := next(self._directory.glob(f"*-{run.id}"), None):
            previous.rename(directory)  # the name changes with the run's labels
        directory.mkdir(parents=True, exist_ok=True)
        files = sorted(directory.glob(f"{_FILE_PREFIX}*.nexus-*"))
        if not files or not files[-1].name.endswith(run.digest):
            content = io.BytesIO()
            records = RecordWriter(content)
            for event in _iter_events(run):
                event.wall_time = run.finished.timestamp()
                records.write(event.SerializeToString())
            # A running TensorBoard reads only files whose names sort after those it has read.
            revision = int(files[-1].name.split(".")[3]) + 1 if files else 0
            files.append(directory / f"{_FILE_PREFIX}{revision:010d}.nexus-{run.digest}")
            write_atomically(files[-1], content.getvalue())
        for file in files[:-1]:
            if file.stat().st_size:
                file.open("wb").close()  # if it were deleted, a running reader would never advance


def _format_directory_name(name: str, identifier: str) -> str:
    stem = "-".join(re.findall(r"\w+(?:[.=+-]\w+)*", name))
    return f"{stem.encode()[:_MAX_STEM_BYTES].decode(errors='ignore') or 'unnamed'}-{identifier}"


def _iter_events(run: TrackedRun) -> Iterator[Event]:
    yield Event(file_version="brain.Event:2")
    # This makes a reader discard what it has read from the file that this one replaces.
    yield Event(step=0, session_log=SessionLog(status=SessionLog.START))
    labels = {name: text for name, text in run.labels.items() if text}
    yield Event(summary=hparams_pb(run.settings | labels, run.id, run.finished.timestamp()))
    # Scalars are stored in fp32, so this has the exact byte counts. Indentation turns Markdown off.
    entries = labels | run.metrics | run.settings
    text = "\n".join(f"    {name}: {value}" for name, value in entries.items())
    yield Event(summary=text_pb("run", text))
    for step, values in [(0, run.metrics), *run.curves.items()]:
        scalars = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        yield Event(step=step, summary=Summary(value=scalars))
