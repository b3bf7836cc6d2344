"""Column names, which may reach into structs: "a.b" is field b of column a."""

from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from rowdeal.errors import DataError, unknown_column


def resolve(schema: pa.Schema, name: str) -> tuple[str, tuple[str, ...], pa.DataType]:
    """The top-level column that `name` lies in, the struct fields below it, and the type there."""
    if not isinstance(name, str):
        raise TypeError(f"a column name must be a string, not {name!r}")
    found = _find(schema, name)
    if found is None:
        raise unknown_column(name, _known(schema, name))
    (top, *path), kind = found
    return top, tuple(path), kind


def reach(array: pa.Array, path: tuple[str, ...]) -> pa.Array:
    """The field at `path`, null wherever a struct above it is."""
    for name in path:
        array = pc.struct_field(array, [array.type.get_field_index(name)])
    return array


def _find(
    fields: pa.Schema | pa.StructType, name: str
) -> tuple[tuple[str, ...], pa.DataType] | None:
    # Names may hold dots themselves, so try each cut, the longest name first.
    cut = len(name)
    while cut >= 0:
        head = name[:cut]
        indices = fields.get_all_field_indices(head)
        if len(indices) > 1:
            raise DataError(f"several fields are named {head!r}: rename all but one")
        if indices:
            kind = fields.field(indices[0]).type
            if cut == len(name):
                return (head,), kind
            if pa.types.is_struct(kind) and (below := _find(kind, name[cut + 1 :])):
                return (head, *below[0]), below[1]
        cut = name.rfind(".", 0, cut)
    return None


def _known(fields: Iterable[pa.Field], wanted: str, prefix: str = "") -> Iterator[str]:
    for field in fields:
        name = prefix + field.name
        yield name
        if pa.types.is_struct(field.type) and wanted.startswith(name + "."):
            yield from _known(field.type, wanted, name + ".")
