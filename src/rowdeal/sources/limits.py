"""How much a source may hold."""

from collections import Counter

import pyarrow as pa

from rowdeal.errors import DataError
from rowdeal.sources.take import child_types

MAX_ROWS = 1 << 40
MAX_ROW_BYTES = (1 << 31) - 1
MAX_COLUMNS = 100_000
MAX_DEPTH = 32


def check_rows(rows: float) -> None:
    if rows > MAX_ROWS:
        raise DataError(
            f"the data has {rows:,.0f} rows, and the limit is {MAX_ROWS:,}: open a part of it"
        )


def check_row_bytes(nbytes: int) -> None:
    if nbytes > MAX_ROW_BYTES:
        raise DataError(
            f"a row has {nbytes:,} bytes, and the limit is 2 GiB: leave out or cut its column"
        )


def check_width(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise DataError(
            f"the data has {columns:,} columns, and the limit is {MAX_COLUMNS:,}: store wide "
            "features as one array or list column"
        )


def check_schema(schema: pa.Schema, where: str) -> None:
    check_width(len(schema))
    if not len(schema):
        raise DataError(f"{where} has no columns")
    if repeated := [name for name, count in Counter(schema.names).items() if count > 1]:
        raise DataError(f"{where} has several columns named {repeated[0]!r}: rename all but one")
    for field in schema:
        level = [field.type]
        for _ in range(MAX_DEPTH + 1):
            if not (level := [child for kind in level for child in child_types(kind)]):
                break
        else:
            raise DataError(
                f"column {field.name!r} of {where} is nested more than {MAX_DEPTH} deep, which is "
                "the limit: flatten it"
            )
