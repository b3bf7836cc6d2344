"""One schema for data whose schemas differ, and conversion to it that changes no value."""

from collections import Counter
from collections.abc import Iterable, Iterator

import pyarrow as pa

from rowdeal.errors import DataError
from rowdeal.sources.take import no_columns

_T = pa.types


def unify(schemas: Iterable[tuple[str, pa.Schema]]) -> pa.Schema:
    """The schema that holds every (name, schema) pair's columns, in order of first appearance."""
    named = list(schemas)
    fields: dict[str, pa.Field] = {}
    origin: dict[str, str] = {}  # who gave each column its present type
    seen: Counter[str] = Counter()
    for where, schema in named:
        for name, count in Counter(schema.names).items():
            if count > 1:
                raise DataError(f"{where} has {count} columns named {name!r}. Rename all but one.")
            seen[name] += 1
        for field in schema:
            known = fields.get(field.name)
            merged = field if known is None else _common_field(known, field)
            if merged is None:
                raise DataError(
                    f"column {field.name!r} is {fields[field.name].type} in {origin[field.name]} "
                    f"but {field.type} in {where}, and no type holds both. "
                    "Rewrite one of them, or open them separately."
                )
            if known is None or merged.type != known.type:
                origin[field.name] = where
            fields[field.name] = merged
    return pa.schema(
        [f if seen[name] == len(named) else f.with_nullable(True) for name, f in fields.items()],
        named[0][1].metadata,
    )


def clashing(schemas: Iterable[pa.Schema]) -> set[str]:
    """The columns that no one type holds."""
    types: dict[str, pa.DataType] = {}
    names = set()
    for schema in schemas:
        for field in schema:
            common = _common_type(types.get(field.name, field.type), field.type)
            if common is None:
                names.add(field.name)
            else:
                types[field.name] = common
    return names


def conform(batch: pa.RecordBatch, schema: pa.Schema, where: str) -> pa.RecordBatch:
    """The batch's columns as `schema` orders and types them; absent ones are null."""
    if batch.schema.equals(schema):
        return batch
    if not len(schema):
        return no_columns(len(batch))
    present = dict(zip(batch.schema.names, batch.columns, strict=True))
    arrays = []
    for field in schema:
        try:
            arrays.append(_convert(present.get(field.name), field.type, len(batch)))
        except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
            raise DataError(
                f"column {field.name!r} of {where} does not fit {field.type}, its type in the "
                f"rest of the data ({error}). Rewrite the data with one type for this column."
            ) from None
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def leaves(array: pa.Array) -> Iterator[pa.Array]:
    """The flat arrays inside lists, maps and structs, in the order of their fields."""
    if _T.is_struct(array.type):
        for child in array.flatten():
            yield from leaves(child)
    elif _is_list(array.type) or _T.is_map(array.type):
        yield from leaves(array.values)
    else:
        yield array


def _common_field(a: pa.Field, b: pa.Field) -> pa.Field | None:
    common = _common_type(a.type, b.type)
    if common is None:
        return None
    return a.with_type(common).with_nullable(a.nullable or b.nullable or _T.is_null(b.type))


def _is_list(kind: pa.DataType) -> bool:
    return _T.is_list(kind) or _T.is_large_list(kind) or _T.is_fixed_size_list(kind)


def _common_type(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    if a == b or _T.is_null(b):
        return a
    if _T.is_null(a):
        return b
    if _T.is_dictionary(a) != _T.is_dictionary(b):
        return _common_type(*(t.value_type if _T.is_dictionary(t) else t for t in (a, b)))
    if _is_list(a) and _is_list(b):
        item = _common_field(a.value_field, b.value_field)
        if item is None:
            return None
        if _T.is_fixed_size_list(a) and _T.is_fixed_size_list(b) and a.list_size == b.list_size:
            return pa.list_(item, a.list_size)
        large = _T.is_large_list(a) or _T.is_large_list(b)
        return pa.large_list(item) if large else pa.list_(item)
    if _T.is_struct(a) and _T.is_struct(b):
        try:
            return pa.struct(unify([("", pa.schema(a)), ("", pa.schema(b))]))
        except DataError:
            return None
    if _T.is_map(a) and _T.is_map(b):
        key, item = _common_type(a.key_type, b.key_type), _common_type(a.item_type, b.item_type)
        return None if key is None or item is None else pa.map_(key, item)
    unviewed = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}
    pair = [unviewed.get(t.id, t) for t in (a, b)]
    if any(map(_T.is_floating, pair)):
        if any(map(_T.is_decimal, pair)):
            return None  # Arrow would round the decimals without a word
        if any(map(_T.is_integer, pair)):
            return pa.float64()  # the cast refuses an integer that it cannot hold
    if any(map(_T.is_decimal, pair)):  # Arrow leaves an integer a digit short
        pair = [pa.decimal128(20) if _T.is_integer(t) else t for t in pair]
    try:
        schemas = [pa.schema([("x", t)]) for t in pair]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return None


def _convert(array: pa.Array | None, kind: pa.DataType, rows: int) -> pa.Array:
    if array is None or _T.is_null(array.type):
        return pa.nulls(rows, kind)
    if array.type == kind:
        return array
    if array.null_count == rows and _common_type(array.type, kind) is None:
        return pa.nulls(rows, kind)  # Arrow may have no cast between the two
    # Arrow's own cast of structs matches fields by position in some releases.
    if _T.is_struct(kind) and _T.is_struct(array.type):
        children = {field.name: array.field(i) for i, field in enumerate(array.type)}
        arrays = [_convert(children.get(field.name), field.type, rows) for field in kind]
        return pa.StructArray.from_arrays(arrays, fields=list(kind), mask=array.is_null())
    if _is_list(kind) and _is_list(array.type) and _T.is_nested(kind.value_type):
        array = pa.concat_arrays([array.cast(pa.large_list(array.type.value_field))])
        values = _convert(array.values, kind.value_type, len(array.values))
        array = pa.LargeListArray.from_arrays(array.offsets, values, mask=array.is_null())
    return array.cast(kind)
