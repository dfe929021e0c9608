"""Checks quickly that a Ray cluster responds at RAY_ADDRESS.

`ray.init` would retry for minutes, even if another service listens at that address.
"""

import os
import socket
from urllib.parse import urlsplit

from nexus_bench.errors import InputError

CONNECT_TIMEOUT_S = 5
# A gRPC server answers the HTTP/2 connection preface with a SETTINGS frame (RFC 9113, 3.4).
_SETTINGS_FRAME_TYPE = b"\x04"
_CONNECTION_PREFACE = (
    b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes(3) + _SETTINGS_FRAME_TYPE + bytes(5)
)


def get_reachable_address() -> str:
    """Return RAY_ADDRESS, or raise InputError if no gRPC server responds there."""
    address = os.environ.get("RAY_ADDRESS", "")
    try:
        url = urlsplit(address if "://" in address else f"//{address}")
        if not url.port:
            raise ValueError
        with socket.create_connection((url.hostname, url.port), CONNECT_TIMEOUT_S) as connection:
            if os.environ.get("RAY_USE_TLS", "").lower() not in ("1", "true"):
                connection.sendall(_CONNECTION_PREFACE)
                if connection.recv(9)[3:4] != _SETTINGS_FRAME_TYPE:
                    raise OSError("another service uses that port; Ray's default is 6379")
    except ValueError:
        raise InputError("set RAY_ADDRESS to the cluster's head, as HOST:PORT.") from None
    except OSError as error:
        raise InputError(
            f"no Ray cluster answers at {address}: {error.strerror or error}."
        ) from None
    return address
