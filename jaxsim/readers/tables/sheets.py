"""A file or a DataFrame as titled columns of cells, with rows numbered as in a spreadsheet."""

import collections
import csv
import dataclasses
import functools
import io
import itertools
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jaxsim.model.errors import Argument, ModelError, describe_unknown
from jaxsim.readers.files import read_text
from jaxsim.readers.tables import cells
from jaxsim.readers.tables.cells import Cell

if TYPE_CHECKING:
    import pandas

Grid = list[list[Cell]]

_SEPARATORS = "\t;,| "
_ROWS_TO_CHOOSE_BY = 5000
_MOST_BYTES = 100_000_000


@dataclass(frozen=True)
class HeaderRule:
    """How the header is known: `find` gives the titles in a row that could head a key column.

    With `retitle`, the first such column takes that title, and so another may have its own.
    `pads` says, from the titles, whether a row may leave out its last cells.
    """

    find: Callable[[Sequence[str]], list[str]]
    fewest_columns: int
    retitle: str | None = None
    pads: Callable[[Sequence[str]], bool] = lambda titles: False


@dataclass(frozen=True, eq=False)
class Sheet:
    """The rows below the header that are not empty. Masks have an entry for each."""

    columns: dict[str, list[Cell]]
    row_numbers: list[int]
    separator: str
    notes: list[str]
    # A DataFrame's columns of numbers again, since a large one is slow to read cell by cell.
    arrays: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def place(self, index: int, title: str) -> str:
        """How a message refers to a cell."""
        return f"row {self.row_numbers[index]}, column {title!r}"

    def refuse(self, wrong: np.ndarray, title: str, cause: str) -> None:
        """Raise for the first row of a mask, if it has one."""
        if wrong.any():
            index = int(wrong.argmax())
            cell = cells.label(self.columns[title][index])
            shown = repr(cell) if cell else "an empty cell"
            raise ModelError(f"{self.place(index, title)}: {shown} ", cause)

    def find(self, title: object, argument: str) -> str:
        """The one column that `title` means. Errors name `argument` as its source."""
        label = cells.label(title)
        found = cells.alike(label, self.columns) or cells.alike(_titles([label])[0], self.columns)
        if not found:
            raise ModelError(
                Argument(argument), f": {describe_unknown('column', title, self.columns)}"
            )
        if len(found) > 1:
            raise ModelError(
                Argument(argument), f": {title!r} could be column {found[0]!r} or {found[1]!r}"
            )
        return found[0]

    def labels(self, title: str) -> np.ndarray:
        """A column's cells as names or codes."""
        if title in self.arrays:
            distinct, places = np.unique(self.arrays[title], return_inverse=True)
            return np.array([cells.label(x) if x == x else "" for x in distinct], str)[places]
        return np.array(list(map(functools.cache(cells.label), self.columns[title])), str)

    def filled(self, title: str) -> np.ndarray:
        """Which of a column's cells have a value."""
        if title in self.arrays:
            return ~np.isnan(self.arrays[title])
        return ~np.array(list(map(functools.cache(cells.is_missing), self.columns[title])), bool)

    def numbers(self, title: str | None, wanted: np.ndarray) -> np.ndarray:
        """NaN where a cell is missing or not wanted, or there is no such column."""
        values = np.full(len(wanted), np.nan)
        if title is None:
            return values
        if title in self.arrays:
            self.refuse(wanted & np.isinf(self.arrays[title]), title, "is not a finite number")
            return np.where(wanted, self.arrays[title], values)
        mark, column = self._decimal_mark(title), self.columns[title]
        rows = np.flatnonzero(wanted & self.filled(title)).tolist()
        read: dict[Cell, float] = {}
        for index in rows:
            if column[index] not in read:
                read[column[index]] = self._number(index, title, mark)
        values[rows] = [read[column[index]] for index in rows]
        return values

    def _number(self, index: int, title: str, mark: str | None) -> float:
        cell = self.columns[title][index]
        found = cells.readings(cell)
        if not found:
            raise ModelError(f"{self.place(index, title)}: {cell!r} is not a finite number")
        # A mark is taken to group thousands only where another cell proves that some do.
        settled = mark is not None and (mark in str(cell) or self._marks[1])
        if len(set(found.values())) > 1 and not settled:
            small, large = sorted(found.values(), key=abs)
            raise ModelError(
                f"{self.place(index, title)}: {cell!r} is ambiguous, since its mark may be "
                f"decimal or may group thousands; write {small:.4f} or {large:.0f}"
            )
        return found[mark] if mark in found else next(iter(found.values()))

    @functools.cached_property
    def _marks(self) -> tuple[set[str], bool]:
        return cells.decimal_marks(
            x for title, x in self.columns.items() if title not in self.arrays
        )

    def _decimal_mark(self, title: str) -> str | None:
        """For cells such as 1.234, which have two readings; None if the table does not say."""
        if marks := self._marks[0]:
            return next(iter(marks)) if len(marks) == 1 else None
        # Semicolons go with decimal commas, and 950 beside 1.234 suggests counts.
        hundreds = any(re.fullmatch(r"[1-9]\d\d", str(cell)) for cell in set(self.columns[title]))
        return None if self.separator == ";" or (hundreds and self.separator != ",") else "."


def read_sheet(data: object, header_rule: HeaderRule) -> Sheet:
    """The table in a DataFrame, or in a text or xlsx file whose header `header_rule` finds."""
    import pandas

    if isinstance(data, pandas.DataFrame):
        return _read_frame(data)
    if not isinstance(data, str | os.PathLike):
        raise ModelError(
            f"data must be a DataFrame or the path of a CSV, TSV or xlsx file, "
            f"not a {type(data).__name__}"
        )
    path = Path(data).expanduser()
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise ModelError(
                f"{data} is larger than the limit of {_MOST_BYTES / 1e6:g} MB for a table"
            )
        if path.suffix.lower() in (".xlsx", ".xlsm"):
            return _read_workbook(path, header_rule)
    except OSError as error:
        raise ModelError(f"cannot read {data}: {error.strerror or error}") from None
    return _read_text(read_text(path), header_rule)


def _read_frame(frame: "pandas.DataFrame") -> Sheet:
    if frame.columns.nlevels > 1:
        raise ModelError("the DataFrame has several levels of column titles; give it one")
    if named := [name for name in frame.index.names if name not in (None, *frame.columns)]:
        frame = frame.reset_index(named)
    header = list(map(cells.tidy, frame.columns))
    return _read_plain_frame(frame) or _below_header([header, *_grid(frame)], 0, "", [])


def _read_plain_frame(frame: "pandas.DataFrame") -> Sheet | None:
    """Column by column, which is quick; or None if a title or a row needs the care a file gets."""
    titles = _titles(list(map(cells.tidy, frame.columns)))
    if not (titles and all(titles)) or len({*titles}) < len(titles) or {"c", "C"} & {*titles}:
        return None
    columns, arrays, filled = {}, {}, np.zeros(len(frame), bool)
    for title, (_, given) in zip(titles, frame.items(), strict=True):
        if given.dtype.kind in "iuf" and not (given.abs() > 2**53).any():
            arrays[title] = given.to_numpy(float, na_value=np.nan)
            column = arrays[title].astype(object)
            column[np.isnan(arrays[title])] = ""
            filled |= ~np.isnan(arrays[title])
        else:
            places, distinct = given.factorize()
            read = [*map(cells.tidy, distinct), ""]
            if title == titles[0] and any(re.match("[#Cc@]", str(x)) for x in read):
                return None  # Some rows may be comments.
            column = np.array(read, object)[places]
            filled |= column != ""
        columns[title] = column.tolist()
    if filled.any() and filled.all():
        return Sheet(columns, list(range(2, len(frame) + 2)), "", [], arrays)
    return None


def _grid(frame: "pandas.DataFrame", for_nan: str = "") -> Grid:
    rows = frame.astype(object).where(frame.notna(), for_nan).to_numpy()
    return [list(map(cells.tidy, row)) for row in rows]


def _read_workbook(path: Path, header_rule: HeaderRule) -> Sheet:
    import pandas

    content = io.BytesIO(path.read_bytes())
    try:
        book = pandas.read_excel(
            content, None, header=None, dtype=object, na_filter=False, engine="openpyxl"
        )
    except Exception as error:  # A damaged workbook can fail in the zip, the XML or openpyxl.
        raise ModelError(f"cannot read {path} as an xlsx workbook: {error}") from None
    # Here an empty cell is "", and NaN is what pandas makes of #DIV/0! and its kin.
    grids = {name: _grid(frame, "#ERROR") for name, frame in book.items() if not frame.empty}
    name, header = _choose(grids, header_rule)
    others = ", ".join(repr(other) for other in grids if other != name)
    notes = [f"Only sheet {name!r} was read, and not {others}."] if others else []
    return _below_header(_retitled(grids[name], header, header_rule), header, "", notes)


def _read_text(text: str, header_rule: HeaderRule) -> Sheet:
    heads = {separator: _split(text, separator, _ROWS_TO_CHOOSE_BY) for separator in _SEPARATORS}
    if all(fault and not grid for grid, fault in heads.values()):
        raise ModelError(heads[","][1])
    separator, header = _choose({key: grid for key, (grid, _) in heads.items()}, header_rule)
    grid, fault = _split(text, separator, None)
    if fault:
        raise ModelError(fault)
    notes = []
    # Among aligned columns, the cell that is missing may be any of them.
    aligned = separator == " " and re.search(r"\S  +\S", text)
    if header_rule.pads(_titles(grid[header])) and not aligned:
        short = [
            row
            for row in grid[header + 1 :]
            if 1 < len(row) < _width(grid[header]) and not str(row[0]).startswith("#")
        ]
        if count := sum(bool(_width(row)) for row in short):
            notes.append(f"Short rows, whose last cells are taken as empty: {count}.")
        for row in short:
            row += [""] * (_width(grid[header]) - len(row))
    return _below_header(_retitled(grid, header, header_rule), header, separator, notes)


def _split(text: str, separator: str, most: int | None) -> tuple[Grid, str]:
    """The rows up to any fault, and the fault."""
    # Not pandas.read_csv, which pads short rows and renames repeated titles without a word.
    lines = (line.strip(" \n") + "\n" for line in io.StringIO(text))
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    grid: Grid = []
    tidy = functools.cache(cells.tidy)
    try:
        for row in itertools.islice(rows, most):
            if separator == " " and row[:1] == ["#"] and row[1:]:  # as numpy.savetxt begins a line
                row = [f"# {row[1]}", *row[2:]]
            grid.append(list(map(tidy, row)))
    except csv.Error as error:
        return grid, f"row {len(grid) + 1} has a misplaced quotation mark ({error})"
    return grid, ""


def _choose(grids: dict[str, Grid], header_rule: HeaderRule) -> tuple[str, int]:
    """The grid that looks most like a table, the first among equals, and its header's index."""
    found = {
        key: _header(grid, header_rule) for key, grid in grids.items() if any(map(_width, grid))
    }
    if not found:
        raise ModelError("the table is empty")

    def likeness(separator: str) -> tuple[int, bool]:
        """With no key to go by, `a,b` over `1,5` is two columns, and not one with decimals."""
        sureness, header = found[separator]
        widths = {len(row) for row in grids[separator][header:] if _width(row)}
        return sureness, sureness == 1 and len(widths) == 1 and widths != {1}

    best = max(found, key=likeness)
    return best, found[best][1]


def _header(grid: Grid, header_rule: HeaderRule) -> tuple[int, int]:
    """How sure the header is, and its index. It is the last row to name a key before one is given.

    Without one it is the row above the first numbers, so that a message can list its titles.
    """
    header, column, guess, above = None, 0, None, None
    for index, row in enumerate(grid):
        if _width(row) < header_rule.fewest_columns:
            continue
        key = row[column] if column < len(row) else ""
        if header is not None and (cells.readings(key) or cells.is_date_or_clock(key)):
            return 3, header
        titles = _titles(row)
        if keys := header_rule.find(titles):
            header, column = index, titles.index(keys[0])
        if guess is None and any(map(cells.readings, row)):
            guess = index if above is None else above
        above = index
    if header is not None:
        return 2, header
    return (
        (0, next(i for i, row in enumerate(grid) if _width(row))) if guess is None else (1, guess)
    )


def _retitled(grid: Grid, header: int, header_rule: HeaderRule) -> Grid:
    titles = _titles(grid[header])
    if header_rule.retitle and (keys := header_rule.find(titles)):
        grid[header][titles.index(keys[0])] = header_rule.retitle
    return grid


def _titles(row: Sequence[Cell]) -> list[str]:
    """Without the mark that makes a header a comment, for NumPy and for NONMEM."""
    titles = list(map(cells.label, row))
    return [re.sub(r"^#+ ?(?=.)", "", title) for title in titles[:1]] + titles[1:]


def _comments(body: dict[int, list[Cell]], titles: list[str]) -> list[int]:
    """The rows that begin with #, or with C as in NONMEM, where the others begin with a number."""
    folded = {title.casefold() for title in titles}
    nonmem = titles[0].casefold() == "c" or not folded.isdisjoint({"evid", "mdv"})
    # A spreadsheet's errors, such as #DIV/0! and #N/A, are no comments.
    hashed = r"#(?!(N/A|ERROR|[A-Z/0]+[!?])$)"
    mark = re.compile(f"{hashed}|[C@]" if nonmem else hashed, re.IGNORECASE)
    marked = [n for n, row in body.items() if isinstance(row[0], str) and mark.match(row[0])]
    others = {body[n][0] for n in body.keys() - marked} if marked else ()
    if others and all(cells.readings(cell) or cells.is_missing(cell) for cell in others):
        return marked
    # Among names, `#1` may be one. A remark has a space after its mark, or too few cells.
    return [
        n
        for n in marked
        if str(body[n][0]).startswith("#")
        and (" " in str(body[n][0]) or len(body[n]) < _width(titles))
    ]


def _marked_in_column_c(body: dict[int, list[Cell]], titles: list[str]) -> list[int]:
    """NONMEM's column of comment marks need not come first."""
    for index, title in enumerate(titles):
        if title.casefold() != "c":
            continue
        own = {n: row[index] for n, row in body.items() if index < len(row)}
        marked = [n for n, cell in own.items() if not cells.is_missing(cell)]
        if len(marked) < len(own) and all(own[n] in ("C", "c") for n in marked):
            return marked
    return []


def _width(row: Sequence[Cell]) -> int:
    """The length of a row, without the empty cells at its end."""
    width = len(row)
    while width and row[width - 1] == "":
        width -= 1
    return width


def _refuse_ragged_rows(
    body: dict[int, list[Cell]], titles: list[str], width: int, separator: str
) -> None:
    usual = collections.Counter(map(len, body.values())).most_common(1)[0][0]
    for number, row in body.items():
        if len(row) < width or _width(row) > width or len(row) not in (usual, len(titles), width):
            size = _width(row) if _width(row) > width else len(row)
            at = (
                f"column {titles[size]!r} has none"
                if size < width
                else f"column {size} has no title"
            )
            hint = "; a decimal comma needs quotes" if separator == "," and size > width else ""
            if size == 1:
                hint += "; the header and the rows must have the same separator"
            raise ModelError(
                f"row {number} has {size} cells and the header has {width}, so {at}{hint}"
            )


def _below_header(grid: Grid, header: int, separator: str, notes: list[str]) -> Sheet:
    """The rows below row `header` of the grid, without comments."""
    titles, width = _titles(grid[header]), _width(grid[header])
    body = {n: row for n, row in enumerate(grid[header + 1 :], header + 2) if _width(row)}
    comments = {*_comments(body, titles), *_marked_in_column_c(body, titles)}
    for number in comments:
        del body[number]
    if comments:
        notes = [*notes, f"Rows left out for being comments: {len(comments)}."]
    if not body:
        raise ModelError(
            f"the table has no rows below its header, row {header + 1}; names go across the top, "
            "with their values below"
        )
    _refuse_ragged_rows(body, titles, width, separator)
    columns: dict[str, list[Cell]] = {}
    for index, title in enumerate(titles[:width]):
        if title in columns and cells.is_dropped(title):
            title = f"{title} ({index + 1})"
        if title in columns:
            raise ModelError(
                f"row {header + 1}: column {title!r} is repeated, "
                f"as columns {titles.index(title) + 1} and {index + 1}"
            )
        column = [row[index] for row in body.values()]
        if (
            (comments or not index)
            and title.casefold() == "c"
            and all(map(cells.is_missing, column))
        ):
            continue  # NONMEM's column of comment marks
        if title or _width(column):
            columns[title or f"untitled {index + 1}"] = column
    if above := sum(bool(_width(row)) for row in grid[:header]):
        notes = [*notes, f"Rows left out for being above the header: {above}."]
    return Sheet(columns, list(body), separator, notes)
