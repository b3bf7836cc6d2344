"""Numba's cache of compiled kernels, made quicker to load and harmless when its disk is full."""

from contextlib import suppress
from typing import Any

import numba
from numba.core.caching import FunctionCache

#: Releases whose loading is known to need the runtime alone.
_KNOWN = numba.version_info.short <= (0, 68)


class KernelCache(FunctionCache):
    def load_overload(self, signature: Any, context: Any) -> Any:
        if not _KNOWN:
            return super().load_overload(signature, context)
        from numba.core.runtime import rtsys

        # Numba's own method first imports all that it could compile, SciPy's BLAS included,
        # which takes most of a small job's start-up.
        rtsys.initialize(context)
        return self._load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, compiled)
