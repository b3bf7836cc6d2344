"""A loader's state as users store it. Every later release must open what this one writes."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from rowdeal.deal.plan import Place, Plan
from rowdeal.errors import DataError
from rowdeal.order import Window

FORMAT = 1
_LIMIT = 1 << 63


def describe_shuffle(plan: Plan) -> Any:
    if not isinstance(plan.shuffle, Window):
        return plan.shuffle
    groups = np.unique(plan.view.groups()).astype("<i8")
    digest = hashlib.sha256(groups.tobytes()).hexdigest()[:16]
    return {"window": plan.shuffle.rows, "row_groups": len(groups) - 1, "boundaries": digest}


def write(plan: Plan, place: Place, fingerprint: dict[str, Any]) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "epoch": place.epoch,
        "position": place.position,
        "seed": plan.seed,
        "shuffle": describe_shuffle(plan),
        "lanes": plan.lanes,
        "data": fingerprint,
    }


def read(plan: Plan, state: Any) -> tuple[Place, int]:
    """The place and lanes of a state, if it belongs to this plan's data and order."""
    from rowdeal.sources.fingerprint import mismatch

    if not isinstance(state, Mapping):
        raise TypeError(f"the state must be what state_dict() gave, not {state!r:.100}")

    def get(key: str, least: int | None = None) -> Any:
        if key not in state:
            raise ValueError(f"the state has no {key!r}: pass what state_dict() gave, whole")
        value = state[key]
        if least is not None and not (type(value) is int and least <= value < _LIMIT):
            raise ValueError(f"the state is damaged: its {key!r} is {value!r:.100}")
        return value

    if get("format", 1) > FORMAT:
        raise ValueError(
            f"the state has format {state['format']}, and this release reads up to {FORMAT}: "
            "upgrade rowdeal"
        )
    place, lanes = Place(get("epoch", 0), get("position", 0)), get("lanes", 1)
    if difference := mismatch(plan.view, get("data")):
        raise DataError(
            f"the state is of other data than {plan.view.reader.name(0)}. {difference}. Open the "
            "data that it was saved with, or start without it."
        )
    for key, current in (("seed", plan.seed), ("shuffle", describe_shuffle(plan))):
        if get(key) != current:
            raise ValueError(
                f"the state is of another order. {key}: saved {state[key]!r:.200}, current "
                f"{current!r}. Give the loader the saved one, or start without the state."
            )
    if isinstance(plan.shuffle, Window) and plan.shuffle.lanes not in (None, lanes):
        raise ValueError(
            f"the state is of another order. lanes: saved {lanes}, current {plan.shuffle.lanes}. "
            "Leave out Window's lanes to take the saved ones."
        )
    if place.position >= (size := plan.size(place.epoch)):
        raise ValueError(
            f"the state is damaged: its position is {place.position:,} in an epoch of {size:,} rows"
        )
    return place, lanes
