"""The Weights & Biases export, as the transaction logs of its offline mode hold it."""

import json
import re
import socket
import struct
import sys
from collections import defaultdict

import pytest

from tests.support.cli import run_cli, start_cli, wait_until
from tests.support.trackers import write_results

pytestmark = pytest.mark.slow
BLOCK_BYTES, HEADER_BYTES = 32768, 7


def read_log(path):
    """Return the messages of a transaction log, which has LevelDB's log format, by type."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, offset, pending, messages = path.read_bytes(), HEADER_BYTES, b"", defaultdict(list)
    while offset < len(content):
        _, length, kind = struct.unpack_from("<IHB", content, offset)
        offset += HEADER_BYTES + length
        pending += content[offset - length : offset]
        if kind in (1, 4):  # a whole record, or its last fragment
            record, pending = Record.FromString(pending), b""
            field = record.WhichOneof("record_type")
            messages[field].append(getattr(record, field))
        if (padding := -offset % BLOCK_BYTES) < HEADER_BYTES:
            offset += padding
    return messages


def decode_items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def list_logs(directory):
    return sorted(directory.glob("wandb/offline-run-*/*.wandb"))


def test_offline_runs_are_complete_private_and_never_duplicated(tmp_path):
    directory = write_results(tmp_path / "out", is_complete=False)
    with start_cli("export", directory, "--to=wandb") as command:
        wait_until(lambda: len(list_logs(tmp_path)) >= 3, seconds=120)
        command.kill()
    assert run_cli("export", write_results(directory), "--to=wandb").exit_code == 0
    files = {path: path.stat().st_mtime_ns for path in list_logs(tmp_path)}
    assert run_cli("export", directory, "--to=wandb").output == "Exported 8 runs to wandb.\n"
    assert {path: path.stat().st_mtime_ns for path in list_logs(tmp_path)} == files

    logs = {log["run"][0].display_name: log for log in map(read_log, files)}
    assert len(logs) == len(files) == 8
    ((project, group),) = {
        (log["run"][0].project, log["run"][0].run_group) for log in logs.values()
    }
    assert (project, group[:-8]) == ("nexus-bench", "A/B: 'study' ")
    log = logs["fp8, seed 0 (emulated)"]
    config = decode_items(log["run"][0].config.update)
    assert config.items() >= {"precision": "fp8", "basis": "emulated", "lr": 0.003}.items()
    history = [decode_items(row.item) for row in log["history"]]
    assert [row["_step"] for row in history] == list(range(0, 101, 10))
    assert history[-1]["curves/val_loss"] == 2.5
    summary = decode_items(item for message in log["summary"] for item in message.update)
    assert summary.items() >= {"val_loss": 2.5, "peak_bytes": 21_000_000}.items()

    private = map(re.escape, ["planted", str(tmp_path), sys.prefix, socket.gethostname()])
    assert not re.search(rf"(?<!\w)({'|'.join(private)})\b", str(logs))
    assert not any(log["stats"] or log["environment"] or log["output_raw"] for log in logs.values())
    suffixes = {path.suffix for path in tmp_path.glob("wandb/offline-*/**/*") if path.is_file()}
    assert suffixes == {".wandb", ".exported"}


def test_server_that_never_answers_times_out(tmp_path, monkeypatch, silent_server):
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    result = run_cli("export", write_results(tmp_path / "out"), "--to=wandb", "--timeout=20s")
    silent_server.accept()[0].close()
    assert result.exit_code == 3
    assert "The export to wandb failed" in result.output
    assert not list(tmp_path.rglob("*.exported"))
