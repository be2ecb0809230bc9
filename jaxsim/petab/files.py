"""A problem's files: its tables as text, in which each cell knows its place, and their check."""

import json
import logging
import logging.handlers
import math
import re
import shutil
import tempfile
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import jax

from jaxsim.model import expression as ex
from jaxsim.model.errors import ModelError, describe_unknown
from jaxsim.model.expression import Expression
from jaxsim.model.parsing import parse_text
from jaxsim.petab.columns import KINDS, standard_titles

if TYPE_CHECKING:
    import pandas

_NO_VALUE = ("", "nan", "na")
_OWN_FUNCTION = re.compile(r"\b(log|log2|sign)\s*\(")


@dataclass(frozen=True)
class Row:
    """One row of a table. `number` counts the lines of its file."""

    path: Path
    number: int
    cells: dict[str, str]

    def __getitem__(self, column: str) -> str:
        """The cell, which is empty if the table lacks the column."""
        text = self.cells.get(column, "").strip()
        return "" if text.lower() in _NO_VALUE else text

    def where(self, column: str) -> str:
        return f"{self.path.name}, row {self.number}, column {column!r}"

    def refuse(self, column: str, cause: object) -> NoReturn:
        raise ModelError(f"{self.where(column)}: ", cause) from None

    def choice(self, column: str, choices: Collection[str], default: str = "") -> str:
        """A cell that must be one of the `choices`."""
        if (text := self[column] or default) not in choices:
            self.refuse(column, describe_unknown("value", text, [*filter(None, choices)]))
        return text

    def numbers(self, column: str) -> list[float]:
        """Those of a cell, which semicolons part."""
        try:
            return [float(part) for part in self[column].split(";") if part.strip()]
        except ValueError:
            self.refuse(column, f"{self[column]!r} is not a number")

    def real(self, column: str, default: float | None = None) -> float:
        """A cell that is one number."""
        found = self.numbers(column) or ([] if default is None else [default])
        if len(found) != 1:
            self.refuse(column, "one number is needed")
        return found[0]

    def formula(self, column: str, names: Collection[str], text: str | None = None) -> Expression:
        """The cell, or a part of it, as a formula in PEtab's syntax."""
        text = (self[column] if text is None else text).strip()
        if text in names:
            return ex.name(text)
        try:
            return ex.number(float(text))
        except ValueError:
            pass
        try:
            spelled = _OWN_FUNCTION.sub(r"petab_\1(", _powers(text))
            found = parse_text(spelled, names, _own_function)
        except ModelError as error:
            self.refuse(column, error)
        if unknown := found.names.difference(names):
            self.refuse(column, describe_unknown("name", min(unknown), names))
        if "delay" in found.operators:
            self.refuse(column, "delay() is not supported here; make it a rule of the model")
        return found


def _powers(text: str) -> str:
    """PEtab reads a^b^c from the right, and the parser would read it from the left."""
    flat = text = text.replace("**", "^")
    while True:
        if re.search(r"\^\s*[-+]?\s*[\w.]+\s*\^", flat):
            raise ModelError("a power of a power needs brackets, as in a^(b^c)")
        flat, brackets = re.subn(r"\([^()]*\)", "_", flat, count=1)
        if not brackets:
            return text


def _own_function(function: str, x: list[Expression]) -> Expression:
    match function.removeprefix("petab_"), len(x):
        case "log", 1:
            return ex.apply("ln", *x)
        case "log", 2:  # The base is last.
            return ex.apply("ln", x[0]) / ex.apply("ln", x[1])
        case "log2", 1:
            return ex.apply("ln", *x) / ex.number(math.log(2))
        case "sign", 1:
            return ex.apply("gt", *x, ex.ZERO) - ex.apply("lt", *x, ex.ZERO)
    raise ModelError(f"unknown function {function.removeprefix('petab_')!r} of {len(x)} arguments")


class Files:
    """What a YAML file lists.

    Attributes:
        version: 1 or 2.
        model: The SBML file.
    """

    def __init__(self, path: Path) -> None:
        try:
            import petab.v1.yaml as library
        except ImportError:
            raise ModelError("PEtab needs pip install 'jaxsim-kinetics[petab]'") from None
        self.path = path
        self._copies: dict[str, Path | pandas.DataFrame] = {}  # by the name that is listed
        try:
            listed = library.load_yaml(str(path.resolve()))
            self.version = int(str(listed["format_version"]).partition(".")[0])
            library.validate_yaml_syntax(listed)
        except OSError as error:
            raise ModelError(f"cannot read {path}: {error.strerror}") from None
        except Exception as error:  # The parser's, the schema's, or that of a missing version.
            cause = str(error).strip().partition("\n")[0]
            raise ModelError(f"{path} is not the YAML file of a PEtab problem ({cause})") from None
        self._listed = listed
        if len(listed.get("problems", ())) > 1:
            raise ModelError(f"{path.name} lists several problems; give each a file of its own")
        listed = listed | next(iter(listed.get("problems", ())), {})
        for name, extension in (listed.get("extensions") or {}).items():
            if extension.get("required", True):
                raise ModelError(f"{path.name}: the extension {name!r} is not supported")
        self.model = self._model(listed)
        given = {x: listed.get(f"{x}_files") or listed.get(f"{x}_file") or [] for x in KINDS}
        self._tables = {
            kind: [
                self._read(kind, name) for name in ([names] if isinstance(names, str) else names)
            ]
            for kind, names in given.items()
        }

    @property
    def paths(self) -> tuple[Path, ...]:
        return tuple(path for tables in self._tables.values() for path, _ in tables)

    def _model(self, listed: dict[str, Any]) -> Path:
        models = [{"location": each, "language": "sbml"} for each in listed.get("sbml_files", ())]
        models += (listed.get("model_files") or {}).values()
        if len(models) != 1:
            raise ModelError(f"{self.path.name} lists {len(models)} models, and one is supported")
        if (language := models[0]["language"]) != "sbml":
            raise ModelError(f"{self.path.name}: the model is in {language}, and not in SBML")
        self._copies[models[0]["location"]] = path = self._local(models[0]["location"])
        return path

    def _local(self, name: str) -> Path:
        if not (path := self.path.parent / name).is_file():
            raise ModelError(f"{self.path.name} lists {name}, which is not a file on this computer")
        return path

    def _read(self, kind: str, name: str) -> tuple[Path, "pandas.DataFrame"]:
        import pandas

        options = {"keep_default_na": False, "skip_blank_lines": False, "encoding": "utf-8-sig"}
        try:
            path = self._local(name)
            # Otherwise a cell beyond the header is dropped, or shifts its row.
            with warnings.catch_warnings(action="error", category=pandas.errors.ParserWarning):
                table = pandas.read_csv(path, sep="\t", dtype=str, index_col=False, **options)
        except pandas.errors.ParserWarning:
            raise ModelError(f"{name} has rows with more cells than its header") from None
        except (UnicodeError, pandas.errors.ParserError, pandas.errors.EmptyDataError) as error:
            raise ModelError(f"{name} is not a table with tabs, in UTF-8 ({error})") from None
        if len(table.columns) == 1 and re.search("[,;]", table.columns[0]):
            raise ModelError(f"{name}: PEtab's columns must be parted by tabs")
        table = table.fillna("").rename(columns=str.strip)
        filled = table.map(str.strip).ne("")
        wanted = filled.any() | ~table.columns.str.startswith("Unnamed: ")
        table = table.loc[filled.any(axis=1), wanted]
        table.columns = standard_titles(list(table.columns), kind, self.version, name)
        self._copies[name] = table
        return path, table

    def rows(self, kind: str) -> Iterator[Row]:
        """Those of every table of one of the `KINDS`."""
        for path, table in self._tables[kind]:
            for index, cells in zip(table.index, table.to_dict("records"), strict=True):
                yield Row(path, index + 2, cells)

    def table(self, kind: str) -> "pandas.DataFrame":
        """The same rows as one table of text."""
        import pandas

        return pandas.concat([x for _, x in self._tables[kind]], ignore_index=True).fillna("")

    def _tidied(self, folder: Path) -> Path:
        """A copy of the problem without empty rows and columns, which the library would refuse."""
        names = {name: f"{i}-{Path(name).name}" for i, name in enumerate(self._copies)}
        for name, each in self._copies.items():
            if isinstance(each, Path):
                shutil.copy(each, folder / names[name])
            else:
                each.to_csv(folder / names[name], sep="\t", index=False)
        listed = jax.tree.map(lambda leaf: names.get(leaf, leaf), self._listed)
        for each in listed.get("problems", ()):
            each.pop("visualization_files", None)
        (path := folder / "problem.yaml").write_text(json.dumps(listed), encoding="utf-8")
        return path

    def check(self) -> None:
        """Refuse what the library `petab` finds wrong."""
        from petab import v1, v2

        log, handler = logging.getLogger("petab"), logging.handlers.BufferingHandler(10_000)
        log.addHandler(handler)
        propagates, log.propagate = log.propagate, False
        try:
            with warnings.catch_warnings(action="ignore"), tempfile.TemporaryDirectory() as folder:
                tidied = self._tidied(Path(folder))
                problem = (v1 if self.version == 1 else v2).Problem.from_yaml(tidied)
                if self.version == 1:
                    v1.lint_problem(problem)
                    faults = [x.getMessage() for x in handler.buffer if x.levelno >= logging.ERROR]
                else:
                    grave = v2.lint.ValidationIssueSeverity.ERROR
                    faults = [x.message for x in problem.validate() if x.level >= grave]
        except Exception as error:  # The library raises many kinds.
            faults = [str(error)]
        finally:
            log.removeHandler(handler)
            log.propagate = propagates
        if faults:
            raise ModelError(f"{self.path.name} is not valid PEtab: {faults[0].strip()}")
