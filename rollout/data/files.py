"""Reads rows from JSONL, JSON, CSV and Parquet files, in the forms in which people save them."""

import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from offbeat.configs.errors import DataError

MAX_ROW_CHARS = 16 << 20
MAX_JSON_CHARS = 1 << 30  # a .json file is parsed whole
_TITLE_LINES = 20  # how far down a table's header may be
_SEPARATORS = ",;\t|"
_NOT_BLANK = re.compile(r"[^\s\ufeff]")  # concatenated files keep their byte-order marks

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]  # each row with its place, such as "data.csv, line 7"
IsHeader = Callable[[list[str]], bool]


class LocalisedCell(str):
    """A cell of a semicolon-separated table, in which a comma may be a decimal mark."""


class ColumnarRow(dict[str, Any]):
    """A Parquet or Arrow row, which holds a null for each nested key that only other rows have."""


def read_rows(path: Path, is_header: IsHeader) -> Rows:
    """A file's rows. `is_header` tells a table's column names from the title lines above them."""
    rows = _read(path, is_header)
    if (first := next(rows, None)) is None:
        raise DataError(f"{path} has no rows.")
    return itertools.chain([first], rows)


def _read(path: Path, is_header: IsHeader) -> Rows:
    kind = Path(path.name.lower().removesuffix(".gz")).suffix
    try:
        with _open(path) as file:
            if kind == ".parquet":
                yield from _parquet(file, path)
            elif kind in (".jsonl", ".ndjson", ".json"):
                yield from _json(_text(file), path, is_header)
            elif kind in (".csv", ".tsv"):
                yield from _table(_text(file), path, is_header, is_tsv=kind == ".tsv")
            else:
                raise DataError(
                    f"{path}: unknown file type. Use .jsonl, .json, .csv, .tsv or .parquet, "
                    "each with or without .gz."
                )
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"Can't read {path}: {getattr(error, 'strerror', None) or error}") from None


def _open(path: Path) -> Any:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if zipped else path.open("rb")


def _text(file: IO[bytes]) -> IO[str]:
    start = file.read(4)
    file.seek(0)
    # json knows the byte-order marks, and the zero bytes of UTF-16 without one.
    return io.TextIOWrapper(file, json.detect_encoding(start), newline="")


def _lines(text: IO[str], path: Path, most_chars: int) -> Iterator[str]:
    for number in itertools.count(1):
        try:
            line = text.readline(most_chars + 1)
        except UnicodeDecodeError as error:  # in a block of bytes that starts within this line
            before = error.object[: error.start].decode(error.encoding, "replace")
            place = f"{path}, line {number + len(io.StringIO(before + '.', None).readlines()) - 1}"
            encoding = error.encoding.upper()
            raise DataError(f"{place} is not {encoding} text. Save it as UTF-8.") from None
        if len(line) > most_chars:
            limit = f"{most_chars >> 20} MiB"
            raise DataError(f"{path}, line {number} is longer than the limit of {limit}.")
        if not line:
            return
        yield line


def _documents(source: str, path: Path, first_line: int) -> Iterator[Any]:
    """The JSON values that follow each other in a text."""
    decoder, end = json.JSONDecoder(), 0
    while start := _NOT_BLANK.search(source, end):
        try:
            document, end = decoder.raw_decode(source, start.start())
        except json.JSONDecodeError as error:
            place = f"line {first_line + error.lineno - 1}, column {error.colno}"
            raise DataError(f"{path}, {place}: not valid JSON ({error.msg}).") from None
        except (RecursionError, ValueError):
            place = f"{path}, line {first_line}"
            raise DataError(f"{place}: a value is too deep or too long.") from None
        yield document


def _json(text: IO[str], path: Path, is_header: IsHeader) -> Rows:
    """Reads JSON or JSONL. The content decides which it is, since file names often mislead."""
    has_row_lines = _starts_with_row_line(text, path)
    text.seek(0)
    if has_row_lines:
        for number, line in enumerate(_lines(text, path, MAX_ROW_CHARS), 1):
            for value in _documents(line.rstrip(), path, number):
                yield _as_row(value, f"{path}, line {number}")
        return
    source = io.StringIO(newline="")
    for line in _lines(text, path, MAX_JSON_CHARS):
        source.write(line)
        if source.tell() > MAX_JSON_CHARS:
            raise DataError(f"{path} is over the limit of 1 GiB for one JSON document. Use JSONL.")
    documents = _documents(source.getvalue(), path, 1)
    values = (value for document in documents for value in _rows_of(document, is_header))
    for number, value in enumerate(values, 1):
        yield _as_row(value, f"{path}, row {number}")


def _starts_with_row_line(text: IO[str], path: Path) -> bool:
    """Whether the first line is a whole JSON object, and more lines follow it."""
    lines = [*itertools.islice(filter(_NOT_BLANK.search, _lines(text, path, MAX_JSON_CHARS)), 2)]
    try:
        return len(lines) == 2 and isinstance(next(_documents(lines[0], path, 1)), dict)
    except DataError:
        return False


def _rows_of(document: Any, is_header: IsHeader) -> list[Any]:
    if isinstance(document, dict) and not is_header(list(document)):
        for name in ("data", "rows", "examples", "items"):
            rows = document.get(name)
            if isinstance(rows, list) and rows and isinstance(rows[0], dict):
                return rows
    return document if isinstance(document, list) else [document]


def _as_row(value: Any, place: str) -> tuple[str, Row]:
    if not isinstance(value, dict):
        raise DataError(f"{place}: a row must be a JSON object, not {type(value).__name__}.")
    return place, value


def _table(text: IO[str], path: Path, is_header: IsHeader, is_tsv: bool) -> Rows:
    csv.field_size_limit(MAX_ROW_CHARS)
    lines = _lines(text, path, MAX_ROW_CHARS)
    top = list(itertools.islice(lines, _TITLE_LINES))
    skipped, separator = _find_header(top, is_header, "\t" if is_tsv else ",")
    spaced = any(f"{separator} " in header for header in top[skipped:][:1])
    rest, unparsed = itertools.tee(itertools.chain(top[skipped:], lines))
    reader = csv.reader(rest, delimiter=separator, skipinitialspace=spaced, strict=True)
    names: list[str] = []
    line = skipped + 1
    try:
        for cells in reader:
            written = [*itertools.islice(unparsed, skipped + reader.line_num + 1 - line)]
            place, line = f"{path}, line {line}", line + len(written)
            if "".join(cells).strip() in ("", "```"):  # blank, or a Markdown code fence
                continue
            if not names:
                names = _column_names(cells, place)
            elif [cell.strip().lstrip("\ufeff") for cell in cells] != names:  # a repeated header
                if is_tsv and separator == "\t":
                    _refuse_stray_quotes(written, cells, len(names), place)
                yield place, _table_row(names, cells, place, separator)
    except csv.Error as error:
        raise DataError(
            f"{path}, line {line}: broken quoting ({error}). A cell that starts with a quote "
            "must end with one, and double those inside it."
        ) from None


def _refuse_stray_quotes(lines: list[str], cells: list[str], width: int, place: str) -> None:
    """Refuses a row in which two quotes joined cells or rows. Many TSV writers escape no quotes."""
    are_rows = all(line.count("\t") >= width - 1 for line in (lines[0], lines[-1]))
    if are_rows and (len(cells) < width or (len(lines) > 1 and not lines[-1].startswith("\t"))):
        raise DataError(
            f"{place}: a quote opens a cell that takes in what look like further cells or rows. "
            'If the quote is part of the text, write the cell as """like this". Or use JSONL.'
        )


def _find_header(top: list[str], is_header: IsHeader, usual: str) -> tuple[int, str]:
    """The header's line and its separator. A table with one column gets the `usual` separator."""
    fallback = None
    for index, line in enumerate(top):
        if not line.strip() or line.lower().startswith("sep="):
            continue
        splits = {mark: next(csv.reader([line], delimiter=mark)) for mark in _SEPARATORS}
        widest_first = sorted(splits, key=lambda mark: (-len(splits[mark]), mark != usual))
        for mark in widest_first:
            cells = [cell.strip(' "') for cell in splits[mark]]
            is_data = fallback and any(cell.isdecimal() for cell in cells)
            if is_header(cells) and not is_data:
                return index, mark
        fallback = fallback or (index, widest_first[0])
    return fallback or (0, usual)


def _column_names(cells: list[str], place: str) -> list[str]:
    names = [cell.strip() for cell in cells]
    seen: set[str] = set()
    for name in filter(None, names):
        if name in seen:
            raise DataError(f"{place}: two columns are named {name!r}.")
        seen.add(name)
    return names


def _table_row(names: list[str], cells: list[str], place: str, separator: str) -> Row:
    width = max(index for index, name in enumerate(names) if name) + 1
    if any(cell.strip() for cell in cells[width:]):
        raise DataError(
            f"{place} has {len(cells)} cells, but the header has {width}. "
            f"Put quotes around text that holds {separator!r}."
        )
    pairs = itertools.zip_longest(names, cells, fillvalue="")
    kind = LocalisedCell if separator == ";" else str
    return {name: kind(cell.replace("\r\n", "\n")) for name, cell in pairs if name}


def _parquet(file: IO[bytes], path: Path) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(file).iter_batches(1024)
        rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
        for number, row in enumerate(rows, 1):
            yield f"{path}, row {number}", ColumnarRow(row)
    except (pyarrow.ArrowException, KeyError, OverflowError) as error:
        raise DataError(f"{path} is not a readable Parquet file: {error}") from None
