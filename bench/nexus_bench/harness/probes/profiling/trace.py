"""Reads the Chrome trace that torch's profiler exports, and writes a small one to share.

The export is the profiler's stable format, and the only one that has each event's category in every
supported torch version.
"""

import heapq
import json
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, NamedTuple

from nexus_bench.redaction import anonymize_text

DEVICE_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset")
LAUNCH_CATEGORIES = ("cuda_runtime", "cuda_driver")  # Triton and cuBLAS call the driver directly
MAX_SHARED_EVENTS = 20_000
_MAX_NAME_LENGTH = 120  # a templated kernel's name can have thousands of characters
_ALLOCATION = "[memory]"
_KINETO_DEVICE_TYPES = {"cpu": 0, "cuda": 1}


class Event(NamedTuple):
    """A range of time on one thread or CUDA stream, in microseconds."""

    start: float
    end: float
    name: str
    category: str
    thread: int | str
    correlation: int | None = None  # equal for a kernel and the call that launched it


class Allocation(NamedTuple):
    time: float
    byte_count: int


class Trace(NamedTuple):
    events: list[Event]
    allocations: list[Allocation]

    def select_events(self, *categories: str) -> list[Event]:
        return [event for event in self.events if event.category in categories]


def parse_trace(entries: Iterable[Mapping[str, Any]], device_type: str) -> Trace:
    """Convert the `traceEvents` of an export. Only allocations on `device_type` are kept."""
    trace, clean_name = Trace([], []), cache(_clean_name)
    categories = ("cpu_op", "user_annotation", *DEVICE_CATEGORIES, *LAUNCH_CATEGORIES)
    for entry in entries:
        args = entry.get("args", {})
        if entry.get("name") == _ALLOCATION:
            if args["Device Type"] == _KINETO_DEVICE_TYPES[device_type] and args["Bytes"] > 0:
                trace.allocations.append(Allocation(entry["ts"], args["Bytes"]))
        elif entry.get("ph") == "X" and entry.get("cat") in categories:
            start, end, name = entry["ts"], entry["ts"] + entry["dur"], clean_name(entry["name"])
            trace.events.append(
                Event(start, end, name, entry["cat"], entry["tid"], args.get("correlation"))
            )
    return trace


def format_trace(events: list[Event]) -> bytes:
    """Return a Chrome trace of the `MAX_SHARED_EVENTS` longest `events`, starting at time 0.

    It has none of the export's metadata, which includes a path, the host name and process IDs.
    """
    longest = heapq.nlargest(MAX_SHARED_EVENTS, events, key=lambda event: event.end - event.start)
    longest.sort(key=lambda event: event.start)
    track_ids: dict[tuple[bool, int | str], int] = {}
    entries: list[dict[str, Any]] = []
    for event in longest:
        is_on_device = event.category in DEVICE_CATEGORIES
        is_new_track = (track := (is_on_device, event.thread)) not in track_ids
        location = {"pid": 1, "tid": track_ids.setdefault(track, len(track_ids) + 1)}
        if is_new_track:
            title = "GPU stream" if is_on_device else "CPU thread"
            args = {"name": "Phases" if event.category == "phase" else title}
            entries.append({"ph": "M", "name": "thread_name", **location, "args": args})
        start, end = (round(time - longest[0].start, 2) for time in (event.start, event.end))
        times = {"ts": start, "dur": round(end - start, 2)}
        entries.append({"ph": "X", "name": event.name, "cat": event.category, **location, **times})
    content = {"traceEvents": entries, "omittedEvents": len(events) - len(longest)}
    return json.dumps(content, separators=(",", ":")).encode()


def _clean_name(name: str) -> str:
    """Shorten `name`, and anonymize it, because a plug-in can put any text in an annotation."""
    return anonymize_text(name)[:_MAX_NAME_LENGTH]
