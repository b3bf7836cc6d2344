"""Record batches as fields and back, with every value and type unchanged."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from rowdeal.columns import buffers
from rowdeal.columns.shreds import Dictionaries, Path, node
from rowdeal.errors import DataError
from rowdeal.fetch.fields import Encoded, Encoder, Fetched, Reject, Runs
from rowdeal.sources.names import reach
from rowdeal.sources.reader import Reader
from rowdeal.sources.take import no_columns

#: A column, and the struct fields below it.
Place = tuple[str, tuple[str, ...]]


class Lossless(Encoder):
    """One column, or the struct field at `steps` inside it."""

    def __init__(
        self, top: str, steps: tuple[str, ...], type: pa.DataType, dictionaries: Dictionaries
    ) -> None:
        self.columns, self._steps = [top], steps
        path = (top, *steps)
        own = {key: values for key, values in dictionaries.items() if key[: len(path)] == path}
        if path in own:
            type = _roomy(type, len(own[path]))
        self.node = node(type, path, own)
        self.fields = list(self.node.fields(1))
        digests = [f"{key}={digest(values)}" for key, values in own.items()]
        self.key = f"lossless: {path!r}: {type}, {self.fields}, {digests}"

    def encode(self, batch: pa.RecordBatch, reject: Reject) -> Sequence[Encoded]:
        return list(self.node.shred(reach(batch.column(self.columns[0]), self._steps), 1))


class TableCodec:
    """All columns of `schema`.

    With `dictionaries`, from `find_dictionaries`, every decoded batch has those dictionaries.
    Without, a dictionary column keeps its values, and each batch gets a dictionary of its own.
    """

    def __init__(self, schema: pa.Schema, dictionaries: Dictionaries | None = None) -> None:
        self.encoders = [Lossless(f.name, (), f.type, dictionaries or {}) for f in schema]
        pairs = zip(schema, self.encoders, strict=True)
        self.schema = pa.schema([f.with_type(e.node.type) for f, e in pairs], schema.metadata)

    def decode(self, fields: Sequence[Fetched], rows: int) -> pa.RecordBatch:
        """The rows, from the fields of `encoders` in their order, whose memory they share."""
        if not self.encoders:
            return no_columns(rows)
        source = iter(fields)
        arrays = [encoder.node.build(source, rows) for encoder in self.encoders]
        return pa.RecordBatch.from_arrays(arrays, schema=self.schema)


def slice_fields(fields: Sequence[Fetched], start: int, stop: int) -> list[Fetched]:
    """The rows start:stop of fetched fields."""

    def cut(values: np.ndarray, offsets: np.ndarray) -> Runs:
        first = offsets[start]
        return Runs(values[first : offsets[stop]], offsets[start : stop + 1] - first)

    return [cut(*field) if isinstance(field, Runs) else field[start:stop] for field in fields]


def digest(array: pa.Array) -> str:
    """A hash of an array's values that is the same in every process."""
    total = xxhash.xxh3_128()
    for field in node(array.type, (), {}).shred(array, 1):
        for part in field:
            total.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
    return total.hexdigest()


def find_dictionaries(
    reader: Reader,
    places: Sequence[Place] | None = None,
    start: int = 0,
    stop: int | None = None,
) -> dict[Path, pa.Array]:
    """One dictionary for each dictionary type, with all its values in order of first appearance.

    None for `places` means all columns. It reads those that hold a dictionary, if any does.
    """
    found: dict[Path, list[pa.Array]] = {}
    wanted = []
    for top, steps in [(name, ()) for name in reader.schema.names] if places is None else places:
        if has_dictionary(reader.schema.field(top).type):
            wanted.append((top, steps))
    columns = list(dict.fromkeys(top for top, _ in wanted))
    stop = start + 1 if reader.fixed_dictionaries else stop
    for batch in reader.scan(columns, start, stop) if wanted else ():
        for top, steps in wanted:
            for path, values in _dictionaries(reach(batch.column(top), steps), (top, *steps)):
                seen = found.setdefault(path, [])
                if not (seen and seen[-1].equals(values)):
                    seen.append(values)
                    # Merging only when the newcomers outweigh the rest keeps the work linear.
                    if sum(map(len, seen[1:-1])) > len(seen[0]):
                        seen[:-1] = [merge_dictionaries(seen[:-1], path, reader.name(0))]
    return {path: merge_dictionaries(seen, path, reader.name(0)) for path, seen in found.items()}


def find_nulls(reader: Reader, places: Sequence[Place]) -> set[Place]:
    """Those that hold a null. Where the reader cannot tell, each is read up to its first."""
    tops = list(dict.fromkeys(top for top, steps in places if not steps))
    known = reader.known_nulls(tops) if tops else {}
    found = {(top, steps) for top, steps in places if not steps and known.get(top)}
    left, at = [(top, steps) for top, steps in places if steps or top not in known], 0
    while left and at < len(reader):
        for batch in reader.scan(list(dict.fromkeys(top for top, _ in left)), at):
            at += batch.num_rows
            if new := {p for p in left if reach(batch.column(p[0]), p[1]).null_count}:
                found, left = found | new, [place for place in left if place not in new]
                # Starting anew without those columns costs a seek, so it has to spare a good part.
                if len(new) >= len(left):
                    break
    return found


def has_dictionary(type: pa.DataType) -> bool:
    if isinstance(type, pa.BaseExtensionType):
        return has_dictionary(type.storage_type)
    children = (type.field(i).type for i in range(type.num_fields))
    return isinstance(type, pa.DictionaryType) or any(map(has_dictionary, children))


def _dictionaries(array: pa.Array, path: Path) -> Iterator[tuple[Path, pa.Array]]:
    if isinstance(array, pa.DictionaryArray):
        yield path, array.dictionary
    elif has_dictionary(array.type):
        if isinstance(array, pa.StructArray | pa.UnionArray):
            children = [array.field(i) for i in range(array.type.num_fields)]
        else:
            children = [array.storage if isinstance(array, pa.ExtensionArray) else array.values]
        for number, child in enumerate(children):
            yield from _dictionaries(child, (*path, number))


def merge_dictionaries(dictionaries: list[pa.Array], path: Path, where: str) -> pa.Array:
    if all(map(dictionaries[0].equals, dictionaries[1:])):
        return dictionaries[0]
    try:
        values = pc.unique(pa.chunked_array([buffers.without_views(d) for d in dictionaries]))
        return values.cast(dictionaries[0].type)
    except pa.ArrowException as error:
        raise DataError(
            f"{where}: column {path[0]!r} has dictionaries that differ and cannot be "
            f"merged ({error}); store it without a dictionary"
        ) from None


def _roomy(type: pa.DictionaryType, count: int) -> pa.DictionaryType:
    """The type, with wider indices if the merged dictionary has outgrown its own."""
    if count - 1 <= np.iinfo(type.index_type.to_pandas_dtype()).max:
        return type
    return pa.dictionary(pa.int32() if count < 2**31 else pa.int64(), type.value_type, type.ordered)
