"""Texts, or pairs of texts, from a text file, CSV or JSON Lines."""

from __future__ import annotations

import csv
import io
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from aitune.errors import TuningError

MAX_TEXTS = 1024
_SEPARATORS = ",;\t|"
# Parses a table of one column, whose cells may hold any of the separators unquoted.
_NO_SEPARATOR = "\x1f"
_HEADER_ROWS = 50
# The columns that are taken without `--column`, for a text and for a pair.
_TEXTS = ("text", "sentence", "prompt", "input", "content", "document", "passage")
_USUAL: dict[int, list[tuple[str, ...]]] = {
    1: [_TEXTS],
    2: [("query", "question", "sentence1"), (*_TEXTS, "answer", "sentence2")],
}

Row = tuple[str, ...]


def read_rows(path: Path, width: int, columns: Sequence[str]) -> list[Row]:
    """The first rows of `width` texts each. Blank rows are skipped."""
    if columns and len(columns) != width:
        raise TuningError(f"This task reads {width} column(s), and --column was given {len(columns)} time(s).")
    wanted: list[tuple[str, ...]] = [(_plain(name),) for name in columns] or _USUAL[width]
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods", ".numbers", ".parquet"):
        raise TuningError(f"{path} is no text file. Save it as CSV, in UTF-8.")
    if suffix in (".csv", ".tsv"):
        rows = _table_rows(path, wanted)
    elif suffix in (".jsonl", ".ndjson", ".json"):
        rows = _json_rows(path, wanted)
    elif columns or width > 1:
        raise TuningError(f"{path} is read as plain text, which has no columns. Give a .csv or .jsonl file.")
    else:
        rows = ((line.strip(),) for line in _read_text(path).split("\n"))
    found = list(itertools.islice(filter(all, rows), MAX_TEXTS))
    if not found:
        raise TuningError(f"{path} holds no text to tune with.")
    return found


def _read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise TuningError(f"{path} is not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from None
    if "\0" in text:
        raise TuningError(f"{path} is not UTF-8 text: it holds zero bytes. Save it as UTF-8.")
    return text


def _plain(name: str) -> str:
    return " ".join(name.replace("_", " ").split()).casefold()


def _find(names: Sequence[str], wanted: Sequence[Row]) -> list[int] | None:
    plain = list(map(_plain, names))
    places = [next((plain.index(name) for name in choices if name in plain), -1) for choices in wanted]
    return None if -1 in places else places


def _no_column(where: str, names: Sequence[str], wanted: Sequence[Row]) -> TuningError:
    sought = " and ".join("/".join(choices) for choices in wanted)
    return TuningError(f"{where} has no column {sought}. It has {list(names)!r:.200}. Name yours with --column.")


def _reader(text: str, separator: str, strict: bool = False) -> Any:
    return csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)


def _find_header(path: Path, text: str, wanted: Sequence[Row]) -> tuple[str, int, list[str]]:
    """The separator, and the number and cells of the first row that names the columns. Rows above it are a title."""
    top = "\n".join(text.split("\n", _HEADER_ROWS)[:_HEADER_ROWS])
    rows = [(mark, number, row) for mark in _SEPARATORS for number, row in enumerate(_reader(top, mark))]
    headers = [entry for entry in rows if _find(entry[2], wanted)]
    if not headers:
        filled = [row for _, number, row in sorted(rows, key=lambda entry: entry[1]) if any(row)]
        raise _no_column(str(path), max(filled[: 3 * len(_SEPARATORS)], key=len, default=[]), wanted)
    separator, number, header = min(headers, key=lambda entry: (entry[1], -len(entry[2])))
    return separator if len(header) > 1 else _NO_SEPARATOR, number, header


def _table_rows(path: Path, wanted: Sequence[Row]) -> Iterator[Row]:
    text = _read_text(path)
    try:
        separator, number, header = _find_header(path, text, wanted)
    except csv.Error as error:
        raise TuningError(f"{path} is not valid CSV: {error}.") from None
    places, reader = _find(header, wanted) or [], _reader(text, separator, strict=True)
    try:
        for row in itertools.islice(reader, number + 1, None):
            if any(cell.strip() for cell in row[len(header) :]):
                raise TuningError(
                    f"{path}, line {reader.line_num}: it has {len(row)} cells, and the header has {len(header)}. "
                    f"Put text that holds {separator!r} in double quotes."
                )
            if row != header:
                yield tuple(row[place].strip() if place < len(row) else "" for place in places)
    except csv.Error as error:
        raise TuningError(f"{path}, line {reader.line_num}: {error}. Check its double quotes.") from None


def _json_rows(path: Path, wanted: Sequence[Row]) -> Iterator[Row]:
    for number, line in enumerate(_read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise TuningError(f"{where} is not JSON: {error.msg}. Write one whole record on each line.") from None
        if isinstance(record, dict):
            names = list(record)
            if (places := _find(names, wanted)) is None:
                raise _no_column(where, names, wanted)
            values = [record[names[place]] for place in places]
        else:
            values = record if isinstance(record, list) else [record]
        if len(values) != len(wanted) or not all(value is None or isinstance(value, str) for value in values):
            raise TuningError(f"{where} holds {values!r:.80}, and not {len(wanted)} text(s).")
        yield tuple((value or "").strip() for value in values)
