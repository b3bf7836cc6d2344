"""Joining the cluster that RAY_ADDRESS names. rowdeal never starts one."""

import os
import socket
from urllib.parse import urlsplit

import ray

_PATIENCE_SECONDS = 5


def connect(who: str, otherwise: str) -> None:
    """`who` needs the cluster, and `otherwise` says what to do without one."""
    address = os.environ.get("RAY_ADDRESS", "")
    if address in ("", "local"):
        raise ConnectionError(
            f"{who} needs a running cluster: call ray.init() first, or set RAY_ADDRESS. {otherwise}"
        )
    target = urlsplit(address if "//" in address else f"//{address}")
    if target.port:  # Ray would retry for minutes
        try:
            socket.create_connection((target.hostname, target.port), _PATIENCE_SECONDS).close()
        except OSError as error:
            raise ConnectionError(
                f"no Ray cluster answers at {target.hostname}:{target.port}, which RAY_ADDRESS "
                f"names: {error}"
            ) from None
    ray.init(address=address)
