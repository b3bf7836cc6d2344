"""Numba kernels: compiled once per install, and loaded only when first called."""

import importlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any


def kernel(function: Callable[..., Any] | None = None, *, nogil: bool = True) -> Any:
    """Compile a function and cache it on disk.

    Only kernels can call one whose name starts with an underscore, which saves compiling its
    entry from Python.

    Pass `nogil=False` for one that takes microseconds: beside a busy Python thread, getting the
    GIL back takes milliseconds.
    """
    import numba

    from rowdeal.jit_cache import KernelCache

    if function is None:
        return lambda function: kernel(function, nogil=nogil)
    options = {"nogil": nogil, "error_model": "numpy", "no_cfunc_wrapper": True}
    if function.__name__.startswith("_"):
        return numba.njit(function, no_cpython_wrapper=True, **options)
    compiled = numba.njit(function, **options)
    with suppress(RuntimeError):  # neither the install nor the user's cache folder is writable
        compiled._cache = KernelCache(function)
    return compiled


class _Lazy:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        value = getattr(importlib.import_module(self._name), attribute)
        setattr(self, attribute, value)
        return value


def lazy(module: str) -> Any:
    """A module of kernels, imported on first use: Numba takes longer to import than all else."""
    return _Lazy(module)
