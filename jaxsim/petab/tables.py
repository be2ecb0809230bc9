"""The tables of either version of PEtab, as experiments and the measurements made in them."""

import collections
import math
import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from jaxsim.model import expression as ex
from jaxsim.model.errors import ModelError
from jaxsim.model.expression import Expression
from jaxsim.petab.files import Files, Row
from jaxsim.petab.model import SbmlModel
from jaxsim.petab.parameters import BASES, Parameter, read_parameter

Changes = tuple[tuple[str, Expression], ...]  # each target's new value
_NOISES = ("normal", "laplace")
_PARTS = ("observable", "noise")


class Period(NamedTuple):
    """Part of an experiment. One that starts at minus infinity is a pre-equilibration."""

    start: float
    changes: Changes


class Observable(NamedTuple):
    """Its prediction and its noise's size, each with the placeholders that measurements fill."""

    formulas: tuple[Expression, ...]
    placeholders: tuple[list[str], ...]
    scale: str
    noise: str


class Measurement(NamedTuple):
    row: Row
    observable: str
    experiment: str
    time: float
    value: float
    overrides: dict[str, Expression]  # by placeholder


class Tables:
    """A problem, with every name checked, and in the model's spelling."""

    def __init__(self, files: Files) -> None:
        self._files, self.version = files, files.version
        pairs = ((row["petabEntityId"], row["modelEntityId"]) for row in files.rows("mapping"))
        self._aliases = {alias: name for alias, name in pairs if name}
        self.parameters: dict[str, Parameter] = {}
        self._conditions: dict[str, Changes] = {}
        for row in files.rows("parameter"):
            name = self._new(row, "parameterId", self.parameters)
            self.parameters[name] = read_parameter(row, self.version)
        changes = list(self._changes())
        self.targets = {target for _, target, _ in changes}
        self.model = SbmlModel(files.model, {*self.parameters, *self.targets})
        self._names = {*self.model.names, *self.parameters, *self.targets}
        self._meanings = {x: ex.name(y) for x, y in self._aliases.items() if y in self._names}
        self._spellings = {*self._names, *self._meanings}
        for name, parameter in self.parameters.items():
            self._require_settable(name, parameter.row, "parameterId")
        for row, target, column in changes:
            self._require_settable(target, row, "targetId" if self.version > 1 else column)
            if target in dict(self._conditions[row["conditionId"]]):
                row.refuse("targetId", f"the condition sets {target!r} twice")
            self._conditions[row["conditionId"]] += ((target, self._formula(row, column)),)
        self.experiments = self._experiments()
        self.observables: dict[str, Observable] = {}
        for row in files.rows("observable"):
            self.observables[self._new(row, "observableId", self.observables)] = self._observable(
                row
            )
        self._overrides: dict[str, Expression] = {}
        self.measurements = [*map(self._measurement, files.rows("measurement"))]
        if not self.measurements:
            raise ModelError(f"{files.path.name} has no measurements")

    def _new(self, row: Row, column: str, taken: Collection[str]) -> str:
        name = self._aliases.get(row[column], row[column])
        if not name or name in taken:
            row.refuse(column, f"{name!r} is listed twice" if name else "a name is needed")
        return name

    def _require_settable(self, name: str, row: Row, column: str) -> None:
        if name in self.model.network.rules:
            row.refuse(column, f"{name!r} cannot be set, since it is a rule or a stoichiometry")

    def _formula(
        self, row: Row, column: str, more: Collection[str] = (), text: str | None = None
    ) -> Expression:
        names = {*self._spellings, *more} if more else self._spellings
        return ex.substitute(row.formula(column, names, text), self._meanings)

    def _changes(self) -> list[tuple[Row, str, str]]:
        """Each row of the conditions, a target, and the column of its value."""
        found = []
        for row in self._files.rows("condition"):
            if self.version == 1:
                self._new(row, "conditionId", self._conditions)
                columns = [x for x in row.cells if x not in ("conditionId", "conditionName")]
                found += [(row, column, column) for column in columns if row[column]]
            else:
                found.append((row, self._new(row, "targetId", ()), "targetValue"))
            self._conditions[row["conditionId"]] = ()
        return found

    def _condition(self, row: Row, column: str) -> Changes:
        return self._conditions[row.choice(column, self._conditions)]

    def _experiments(self) -> dict[str, list[Period]]:
        found: dict[str, dict[float, Changes]] = collections.defaultdict(dict)
        for row in self._files.rows("experiment"):
            own, time = found[row["experimentId"]], row.real("time")
            if time == math.inf:
                row.refuse("time", "a period cannot start at infinity")
            new = self._condition(row, "conditionId") if row["conditionId"] else ()
            if twice := dict(new).keys() & dict(own.get(time, ())):
                row.refuse("conditionId", f"another condition sets {min(twice)!r} at the same time")
            own[time] = own.get(time, ()) + new
        for own in found.values():
            if list(own) == [-math.inf]:
                own[0] = ()
        periods = {name: [Period(t, own[t]) for t in sorted(own)] for name, own in found.items()}
        return {"": [Period(0, ())]} | periods

    def _experiment(self, row: Row) -> str:
        """Version 1 has no table of them, so they are made as the measurements name them."""
        if self.version > 1:
            return row.choice("experimentId", self.experiments)
        before, during = "preequilibrationConditionId", "simulationConditionId"
        name = f"{row[before]}, then {row[during]}" if row[before] else row[during]
        first = [Period(-math.inf, self._condition(row, before))] if row[before] else []
        self.experiments[name] = [*first, Period(0, self._condition(row, during))]
        return name

    def _observable(self, row: Row) -> Observable:
        def placeholders(part: str) -> list[str]:
            if self.version > 1:
                return [x.strip() for x in row[f"{part}Placeholders"].split(";") if x.strip()]
            pattern = rf"\b{part}Parameter(\d+)_{re.escape(row['observableId'])}\b"
            text = " ".join(row[f"{each}Formula"] for each in _PARTS)
            count = max(map(int, re.findall(pattern, text)), default=0)
            return [f"{part}Parameter{i}_{row['observableId']}" for i in range(1, count + 1)]

        own = tuple(map(placeholders, _PARTS))
        more, itself = [*own[0], *own[1]], {row["observableId"]} - self._names
        predicted = self._formula(row, "observableFormula", more)
        size = self._formula(row, "noiseFormula", [*more, *itself])
        formulas = predicted, ex.substitute(size, dict.fromkeys(itself, predicted))
        if self.version == 1:
            scale = row.choice("observableTransformation", BASES, "lin")
            return Observable(
                formulas, own, scale, row.choice("noiseDistribution", _NOISES, "normal")
            )
        if row["observableTransformation"] not in ("", "lin"):
            row.refuse("observableTransformation", "version 2 has this in 'noiseDistribution'")
        choices = [*_NOISES, *(f"{scale}-{x}" for scale in ("log", "log10") for x in _NOISES)]
        scale, _, noise = row.choice("noiseDistribution", choices, "normal").rpartition("-")
        return Observable(formulas, own, scale or "lin", noise)

    def _measurement(self, row: Row) -> Measurement:
        name, overrides = row.choice("observableId", self.observables), {}
        observable, experiment = self.observables[name], self._experiment(row)
        for part, placeholders in zip(_PARTS, observable.placeholders, strict=True):
            column = f"{part}Parameters"
            texts = row[column].split(";") if row[column] else []
            if len(texts) != len(placeholders):
                row.refuse(
                    column, f"{name!r} has {len(placeholders)} placeholders, not {len(texts)}"
                )
            for placeholder, text in zip(placeholders, texts, strict=True):
                if text not in self._overrides:
                    self._overrides[text] = self._formula(row, column, text=text)
                overrides[placeholder] = self._overrides[text]
        time, value, periods = (
            row.real("time"),
            row.real("measurement"),
            self.experiments[experiment],
        )
        if not time >= (first := next(x.start for x in periods if x.start > -math.inf)):
            row.refuse("time", f"it is before the experiment starts, at {first:g}")
        if not np.isfinite(value) or value <= 0 and observable.scale != "lin":
            row.refuse("measurement", "it must be finite, and above zero on a log scale")
        if (len(periods) > 1 or time == math.inf) and self.model.has_memory:
            row.refuse("time", "a model with delays can have only one period, with finite times")
        return Measurement(row, name, experiment, time, value, overrides)
