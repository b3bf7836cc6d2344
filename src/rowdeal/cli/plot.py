"""Source row against position in the epoch, for a loader's order and for a buffer shuffle."""

from pathlib import Path

import numpy as np

from rowdeal.deal.plan import Plan
from rowdeal.errors import need

_POINTS = 20_000


def buffered(positions: np.ndarray, rows: int, buffer: int) -> np.ndarray:
    """Rows that a buffer shuffle may deal at these positions, drawn without running one.

    Each step deals a random row of the buffer, so the time that it has spent there is geometric.
    """
    random, buffer = np.random.default_rng(0), min(buffer, rows)
    entered = np.minimum(positions + buffer, rows) - random.geometric(1 / buffer, len(positions))
    return np.where(entered < buffer, random.integers(buffer, size=len(positions)), entered)


def draw(plan: Plan, buffer: int | None, file: Path) -> None:
    view = plan.view
    if view.packer is not None:
        view = view.packer.documents
    order, rows = view.order(plan.shuffle, plan.seed, 0, plan.lanes), len(view)
    buffer = buffer or min(10_000, -(-rows // 10))

    def sample(size: int) -> np.ndarray:
        return np.sort(np.random.default_rng(0).choice(size, min(size, _POINTS), replace=False))

    ours, theirs = sample(order.size), sample(rows)
    panels = {
        f"shuffle={plan.shuffle}".replace(", lanes=None", ""): (ours, order.rows(ours)),
        f"a buffer of {buffer:,} rows": (theirs, buffered(theirs, rows, buffer)),
    }
    figure = need("matplotlib.figure", "plot").Figure((10, 4.6), layout="constrained")
    for axes, (title, points) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        axes.scatter(*points, s=max(1, 3000 / max(rows, 100)), linewidths=0, rasterized=True)
        axes.set(title=title, xlabel="position in the epoch", ylabel="source row")
    figure.savefig(file, dpi=120)
