"""Batches as JAX arrays, on one device or spread over many."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from rowdeal import loader
from rowdeal.columns.output import Target
from rowdeal.deal.ahead import Send
from rowdeal.deal.batches import Transform
from rowdeal.deal.convert import Converter, map_leaves
from rowdeal.deal.prefetch import Prefetcher
from rowdeal.errors import DataError, need
from rowdeal.order import Shuffle
from rowdeal.ranks import Ranks, find_ranks

jax: Any = need("jax", "jax")

__all__ = ["Loader"]


class Loader(loader.Loader):
    """A `rowdeal.Loader` that yields JAX arrays.

    Args:
        sharding: a device, or a `NamedSharding` whose first axis is the rows. Over several
            processes the arrays are global, and processes that hold the same rows are one rank.
    """

    def __init__(
        self,
        source: Any,
        batch_size: int,
        *,
        columns: Any = None,
        shuffle: Shuffle = True,
        seed: int = 0,
        last: str = "keep",
        rank: int | None = None,
        world_size: int | None = None,
        transform: Transform | None = None,
        memory: int | str | None = None,
        threads: int | None = None,
        sharding: Any = None,
    ) -> None:
        self._spread = _Spread(sharding)
        super().__init__(source, batch_size, **loader.options(locals()))
        self._check_sharding()

    def _reset(self) -> None:
        self._x64 = bool(jax.config.jax_enable_x64)
        super()._reset()

    def _target(self) -> Target:
        return Target("JAX", times=False, strings=False, x64=self._x64)

    def _converter(self) -> Converter:
        kind = _Arrays if self._spread.on_host() else _Checks
        return kind(self._target(), self._spread)

    def _sender(self) -> Send | None:
        return None if self._spread.on_host() else _Arrays(self._target(), self._spread).send

    def _ranks(self) -> Ranks:
        if self._spread.ranks is None:
            return super()._ranks()
        rank, size = self._spread.ranks
        if self._rank not in (None, rank) or self._world_size not in (None, size):
            raise ValueError(
                f"sharding makes this process rank {rank} of {size}: leave out rank and world_size"
            )
        return find_ranks(rank, size)

    def _start(self) -> Prefetcher:
        if self._x64 != jax.config.jax_enable_x64:  # the columns were bound to the other types
            self.close()
            self._reset()
        self._check_sharding()
        return super()._start()

    def _check_sharding(self) -> None:
        """Every rank comes to the same answer, so none is left waiting for another."""
        spread = self._spread
        if spread.parts == 1 and spread.ranks is None:
            return
        plan = self._plan()
        ranks = plan.ranks.world_size
        each = spread.parts // (spread.ranks[1] if spread.ranks else 1)
        if plan.batch_size % each:
            raise ValueError(
                f"sharding cuts a rank's rows into {each} parts, so batch_size must be a multiple "
                f"of {each}, not {plan.batch_size}"
            )
        schedule = plan.deal(self._position.mark.place).schedule
        for rows in (schedule.size, schedule.size - schedule.origin):
            if plan.last == "keep" and rows % (each * ranks):
                raise ValueError(
                    f"the last step has {rows % (plan.batch_size * ranks)} rows, which sharding "
                    f"cannot cut into {each * ranks} equal parts: use last='drop' or last='pad'"
                )
        signatures = [] if self._transform else [out.signature for out in self._bound.outputs]
        if spread.parts > 1 and any(s.ragged for s in signatures):
            raise DataError(_RAGGED)
        if spread.ranks and ranks > 1 and any(None in s.shape for s in signatures):
            raise DataError(
                "a global array needs one shape on every process: give padded and mask a length, "
                "and image a size"
            )


_RAGGED = "sharding cannot cut unpadded lists by rows: ask for rowdeal.padded(name, length)"


@jax.jit
def _copy(array: Any) -> Any:
    """A third of the time of `device_put` for a small array, once compiled for its shape."""
    return array


def _many_small(arrays: list[np.ndarray]) -> bool:
    """Whether these are small and of one shape, an epoch's last two aside."""
    first = arrays[0]
    few = len(arrays) < 8 or first.nbytes > 32 << 10
    return not few and all(array.shape == first.shape for array in arrays[:-2])


class _Spread:
    """How a sharding spreads the rows of a batch over devices and processes."""

    def __init__(self, sharding: Any) -> None:
        if isinstance(sharding, jax.Device):
            sharding = jax.sharding.SingleDeviceSharding(sharding)
        self.sharding, self.parts = sharding, 1
        #: This process's rank and the world size, if the arrays are global.
        self.ranks: tuple[int, int] | None = None
        if sharding is None or isinstance(sharding, jax.sharding.SingleDeviceSharding):
            return
        if not isinstance(sharding, jax.sharding.NamedSharding):
            raise TypeError(f"sharding must be a device or a NamedSharding, not {sharding!r}")
        held = defaultdict(set)
        for device, (rows,) in self.of(1).devices_indices_map((sharding.mesh.size,)).items():
            held[device.process_index].add(rows.start or 0)
        shares = sorted({tuple(sorted(starts)) for starts in held.values()})
        self.parts = len(set().union(*shares))
        if any(len(share) * len(shares) != self.parts for share in shares):
            raise ValueError(
                "sharding gives processes rows that overlap in part, or unequally many: order the "
                "mesh so that any two hold the same rows or different ones"
            )
        if jax.process_index() not in held:
            raise ValueError("sharding has no device of this process")
        if len(held) > 1:
            self.ranks = shares.index(tuple(sorted(held[jax.process_index()]))), len(shares)

    def of(self, axes: int) -> Any:
        """The sharding of an array that may have fewer axes than it names."""
        spec = getattr(self.sharding, "spec", ())
        if len(spec) <= axes:
            return self.sharding
        return self.sharding.update(spec=jax.sharding.PartitionSpec(*tuple(spec)[:axes]))

    def on_host(self) -> bool:
        """Whether the devices use the host's memory, so that an array needs no copy."""
        if self.sharding is not None:
            return next(iter(self.sharding.device_set)).platform == "cpu"
        device = jax.config.jax_default_device or jax.default_backend()
        return getattr(device, "platform", device) == "cpu"


class _Checks(Converter):
    def __init__(self, target: Target, spread: _Spread) -> None:
        super().__init__(target)
        self._spread = spread

    def lists(self, values: list[np.ndarray], offsets: list[np.ndarray]) -> list[Any]:
        if self._spread.parts > 1:
            raise DataError(_RAGGED)
        return super().lists(values, offsets)


class _Arrays(_Checks):
    def __init__(self, target: Target, spread: _Spread) -> None:
        super().__init__(target, spread)
        self._device = jax.config.jax_default_device

    @contextmanager
    def _settings(self) -> Iterator[None]:
        # JAX keeps these by thread, and would cut 64-bit values short without a word.
        with jax.enable_x64(self.target.x64), jax.default_device(self._device):
            yield

    def arrays(self, arrays: list[np.ndarray]) -> list[Any]:
        sharding, ranks = self._spread.of(arrays[0].ndim), self._spread.ranks
        with self._settings():
            if sharding is None and _many_small(arrays):
                shape = arrays[0].shape
                with jax.transfer_guard("allow"), jax.disable_jit(False):
                    return [_copy(a) if a.shape == shape else jax.device_put(a) for a in arrays]
            if ranks is None:
                return jax.device_put(arrays, sharding)
            shapes = [(*(n * ranks[1] for n in a.shape[:1]), *a.shape[1:]) for a in arrays]
            return jax.make_array_from_process_local_data(sharding, arrays, shapes)

    def send(self, batch: Any) -> Callable[[], Any]:
        moved = map_leaves(lambda x: self.arrays([x])[0] if isinstance(x, np.ndarray) else x, batch)
        return lambda: moved
