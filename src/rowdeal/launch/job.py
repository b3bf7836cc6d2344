"""A script and its inputs: packed by the caller, and run by each worker."""

import contextlib
import importlib.machinery
import io
import linecache
import os
import pickle
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import CodeType
from typing import Any

import cloudpickle

from rowdeal.errors import DataError
from rowdeal.launch.context import Context, set_context
from rowdeal.launch.environment import Place
from rowdeal.launch.failure import WorkerError
from rowdeal.launch.script import Script, home_module
from rowdeal.launch.shared import Store, reduce_reader
from rowdeal.sources import open
from rowdeal.sources.reader import Reader

Inputs = Mapping[Any, Any] | Sequence[Any]


def pack(
    script: Script, inputs: Inputs, store: Store, distribute: Callable[[Any], Any]
) -> tuple[bytes, list[Any]]:
    """A pickle of both, with rows put in the store; and the Ray references that it points to.

    Ray counts only the references that it pickles itself, so those must travel beside the pickle.
    `distribute` makes a source of a `ray.data.Dataset`.
    """
    file = io.BytesIO()
    pickler = _Pickler(file, store)
    keys = list(inputs) if isinstance(inputs, Mapping) else range(len(inputs))
    opened: dict[int, Any] = {}  # data given twice is shared once
    ray_dataset = getattr(sys.modules.get("ray.data"), "Dataset", ())
    with _by_value(script.code):
        with _blamed(f"the function {script.name}, or something that it refers to,"):
            pickler.dump((script, keys))
        for key in keys:
            value = inputs[key]
            if isinstance(value, ray_dataset) and id(value) not in opened:
                opened[id(value)] = value, distribute(value)
            with _blamed(f"input {key!r}"):
                if id(value) not in opened:
                    opened[id(value)] = value, _as_source(value)
                pickler.dump(opened[id(value)][1])
    return file.getvalue(), pickler.references


def run(
    packed: bytes | memoryview,
    references: Sequence[Any],
    store: Store,
    place: Place,
    file: str | None,
    report: Callable[[bytes], None],
) -> WorkerError | None:
    """Be the worker at `place`. Each pickled result goes to `report`; a failure is returned."""
    try:
        place.enter()
        unpickler = _Unpickler(io.BytesIO(packed), [store, *references])
        script, keys = unpickler.load()
        values = [unpickler.load() for _ in keys]
        del unpickler
        inputs = values if isinstance(keys, range) else dict(zip(keys, values, strict=True))
        context = Context(
            place.rank, len(place.nodes), place.local_rank, place.attempt, inputs, report
        )
        set_context(context)
        if (returned := script.run(file)) is not None:
            context.set_result(returned)
    except SystemExit as error:
        if error.code not in (None, 0):
            return _failure(place.rank, f"called sys.exit({error.code!r})", error)
    except BaseException as error:
        line = str(error).strip().partition("\n")[0]
        return _failure(place.rank, f"raised {type(error).__name__}: {line}".rstrip(": "), error)
    return None


def _failure(rank: int, reason: str, error: BaseException) -> WorkerError:
    frames, here = error.__traceback__, Path(__file__).parent
    while frames and frames.tb_next and Path(frames.tb_frame.f_code.co_filename).parent == here:
        frames = frames.tb_next
    return WorkerError(rank, reason, "".join(traceback.format_exception(None, error, frames)))


def _as_source(value: Any) -> Any:
    """The value as a source if it is data; settings, paths and the like stay as they are."""
    if type(value) in (dict, tuple):  # not their subclasses: a model's state is no table
        members = value.values() if isinstance(value, dict) else value
        if not all(map(_has_rows, members)) or len(set(map(len, members))) != 1:
            return value
    elif _is_plain(value):
        return value
    try:
        return open(value)
    except TypeError:
        return value


def _is_plain(value: Any) -> bool:
    """Whether it is a setting, though `open` might take it for paths or arrays."""
    if isinstance(value, Mapping):
        return not type(value).__module__.startswith("h5py.")
    return isinstance(value, str | os.PathLike | list | tuple) or _is_scalar(value)


def _is_scalar(value: Any) -> bool:
    return hasattr(type(value), "__array__") and getattr(value, "ndim", None) == 0


def _has_rows(value: Any) -> bool:
    kind = type(value)
    tabular = hasattr(kind, "__array__") or hasattr(kind, "__arrow_c_stream__")
    return tabular and hasattr(kind, "__len__") and not _is_scalar(value)


@contextlib.contextmanager
def _blamed(what: str) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"{what} cannot be shared as a source: {error}") from error
    except (TypeError, AttributeError, ValueError, RuntimeError, pickle.PicklingError) as error:
        raise TypeError(
            f"{what} cannot be pickled: {error}. Make open files, locks and connections in the "
            "script instead."
        ) from error


@contextlib.contextmanager
def _by_value(code: Any) -> Iterator[None]:
    """Send the function's own code if a worker could not import its module."""
    module = home_module(code) if callable(code) else None
    if (
        module is None
        or module.__name__ in cloudpickle.list_registry_pickle_by_value()
        or _importable(module.__name__)
    ):
        yield
        return
    cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def _importable(name: str) -> bool:
    return importlib.machinery.PathFinder.find_spec(name.partition(".")[0]) is not None


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, store: Store) -> None:
        super().__init__(file)
        self.references: list[Any] = []
        self._store = store
        ray = sys.modules.get("ray")
        self._counted = (ray.ObjectRef, ray.actor.ActorHandle) if ray else ()

    def reducer_override(self, value: Any) -> Any:
        if value is self._store:
            return _outside, (0,)
        if isinstance(value, self._counted):
            self.references.append(value)
            return _outside, (len(self.references),)
        if isinstance(value, CodeType):  # cloudpickle drops what tracebacks need
            name = value.co_filename
            return _locate, (*self.dispatch_table[CodeType](value), name, linecache.getlines(name))
        if isinstance(value, Reader):
            return reduce_reader(value, self._store)
        return super().reducer_override(value)


def _locate(make: Callable[..., CodeType], parts: Any, name: str, lines: list[str]) -> CodeType:
    linecache.cache[name] = (0, None, lines, name)
    return make(*parts).replace(co_filename=name)


def _outside(index: int) -> Any:
    """Stands in a pickle for an object that travels beside it."""
    raise pickle.UnpicklingError("only a worker can load a packed job")


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, outside: Sequence[Any]) -> None:
        super().__init__(file)
        self._outside = outside

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._outside.__getitem__ if found is _outside else found
