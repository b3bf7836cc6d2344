"""Sources held in a Ray cluster's object store. Ray itself is imported on first use."""

from typing import Any

from rowdeal.errors import need
from rowdeal.sources import Source

__all__ = ["distribute"]


def distribute(source: Any) -> Source:
    """Decode a source once, across the nodes of a Ray cluster, into their object stores.

    `source` is a `Source`, anything that `rowdeal.open` takes, or a `ray.data.Dataset`. The result
    has the same rows and gives loaders the same batches. Hand it to workers as an argument; the
    cluster holds its rows while anything refers to it and this process lives.
    """
    need("ray", "ray")
    from rowdeal.ray.spread import spread

    return spread(source)
