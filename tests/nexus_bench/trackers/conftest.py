"""Keeps every tracker's client, in this process and its children, away from other hosts."""

import os
import socket

import pytest

# At collection, and so before any test imports a client.
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}


@pytest.fixture(autouse=True)
def closed_address(tmp_path, monkeypatch):
    """A loopback address that refuses connections, and the default address of each tracker."""
    for name in list(os.environ):
        if name.startswith(("MLFLOW_", "WANDB_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        for name, value in {
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_TRACKING_URI": address,
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_MODE": "offline",
            "WANDB_BASE_URL": address,
            **{f"WANDB_{kind}DIR": tmp_path for kind in ("", "CACHE_", "CONFIG_", "DATA_")},
        }.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.chdir(tmp_path)
        yield address


@pytest.fixture
def silent_server(monkeypatch):
    """A loopback socket that never answers, as the address of MLflow and W&B."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(120)
        for name in ("MLFLOW_TRACKING_URI", "WANDB_BASE_URL"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.getsockname()[1]}")
        yield server
