"""Rows in memory, handed to spawned workers as one copy that they all map."""

import io
import pickle
from typing import Any

from rowdeal.launch.memory_file import MemoryFile
from rowdeal.launch.shared import reduce_reader
from rowdeal.sources.reader import Reader
from rowdeal.sources.view import View


class SharedView:
    """It pickles to a child being spawned, and arrives there as the view."""

    def __init__(self, view: View) -> None:
        store, stream = MemoryFile(), io.BytesIO()
        files: list[MemoryFile] = []

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: Any) -> int | None:
                if not isinstance(value, MemoryFile):
                    return None
                files.append(value)
                return len(files) - 1

            def reducer_override(self, value: Any) -> Any:
                if isinstance(value, Reader) and not getattr(value, "shared", False):
                    return reduce_reader(value, store)
                return NotImplemented

        Pickler(stream, pickle.HIGHEST_PROTOCOL).dump(view)
        self._parts = stream.getvalue(), files

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, self._parts


def _load(data: bytes, files: list[MemoryFile]) -> View:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> MemoryFile:
            return files[index]

    return Unpickler(io.BytesIO(data)).load()
