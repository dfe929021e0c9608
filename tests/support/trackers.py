"""Result directories for the trackers' tests, an MLflow server, and readers of exports."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager

import psutil

from nexus_bench.process_tree import kill_process_tree
from nexus_bench.report.trackers.runs import load_tracked_sweep
from tests.support.cli import wait_until
from tests.support.result_builder import NOT_RUN, ResultBuilder, build_contended_timing

AWKWARD_LABEL = "../<b>*日本語*</b> 'a\" \n" + "é" * 300
AWKWARD_OPTIONS = {
    "a/../b (c)?": "[link](x) **y**",
    "a_.._b__c__": "wandb-artifact://a/b/c:v0",
    "api_key": "planted-secret-1",
    "weights": "/srv/planted-directory/w.pt",
    "long": "x" * 7000,
    "betas": [0.9, 0.95],
}


def write_results(directory, is_complete=True):
    """Write 4 cells with 2 seeds. Unless `is_complete`, only the memory probes have finished."""
    builder = ResultBuilder(directory, seeds=(0, 1), manifest={"name": "A/B: 'study'"})
    pending = {} if is_complete else {"losses": [NOT_RUN] * 2, "times": [NOT_RUN] * 5}
    builder.add_cell("adamw", **pending)
    builder.add_cell("fp8", emulated=True, **{"losses": [2.5, None]} | pending)
    builder.add_cell(
        AWKWARD_LABEL,
        settings={"optimizer": {"name": "mine:Optimizer"} | AWKWARD_OPTIONS},
        **{"times": [build_contended_timing(0.2)] * 5} | pending,
    )
    builder.add_cell("fsdp2", skipped="needs 2 GPUs")
    return builder.write()


def write_in_process(writer_class, directory):
    """Export `directory` without an export process, and return its runs."""
    sweep = load_tracked_sweep(directory)
    writer = writer_class(sweep, directory)
    for run in sweep.runs:
        writer.write_run(run)
    return sweep.runs


@contextmanager
def run_mlflow_server(directory):
    """Yield the address of a server on loopback, whose database is in `directory`."""
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}"]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("MLFLOW_")} | {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_MODEL_CATALOG_URI": "",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    server = subprocess.Popen(
        [*command, "--workers=1", "--backend-store-uri=sqlite:///mlflow.db"],
        cwd=directory,
        env=environment,
    )

    def is_listening():
        assert server.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_until(is_listening, seconds=300)
        yield f"http://127.0.0.1:{port}"
    finally:
        kill_process_tree(psutil.Process(server.pid))
        server.wait()


def read_tensorboard_runs(directory):
    """Return TensorBoard's own reader for each run below `directory`, by its relative path."""
    from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

    runs = EventMultiplexer(size_guidance={"scalars": 0}).AddRunsFromDirectory(str(directory))
    runs.Reload()
    return {name: runs.GetAccumulator(name) for name in runs.Runs()}
