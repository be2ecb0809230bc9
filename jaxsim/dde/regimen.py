"""The doses of a solve as tables, checked and put in order before the solver starts.

A few doses, and those that repeat, are `repeating`: each step looks at all of them. Many single
ones are `listed` in order of time, and a step looks only at the next, so their number changes
neither the compiled code nor the cost of a step.

A table holds plain numbers. What depends on parameters is a formula, which the solver evaluates
for the row at hand, so that a derivative has as few inputs as there are parameters.
"""

import dataclasses
import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxsim.dde.past import tie
from jaxsim.ensemble.clock import AFTER_EVERYTHING
from jaxsim.model import expression as ex
from jaxsim.model.doses import ABSENT, ParsedDose, first_fault, requirements
from jaxsim.model.errors import ModelError
from jaxsim.model.evaluation import evaluate
from jaxsim.model.expression import Expression
from jaxsim.model.values import Values, is_traced
from jaxsim.results.base import static

NO_FORM, COVARIATES = (
    -1,
    -2,
)  # in the column "form": a row that does nothing, and one that sets those
_FEWEST_LISTED, _MOST_LISTED_FORMS, _SHORTEST_LIST = 9, 8, 16


class Form(NamedTuple):
    """What doses of one kind share. Its formulas read parameters, and a row's own `column`s."""

    species: str
    formulas: tuple[tuple[str, Expression], ...]  # by field
    infuses: bool
    limits: tuple[tuple[str, Expression, bool], ...] = ()  # not negative and, if True, not zero


def column(title: str) -> Expression:
    return ex.name(f"the {title}")  # No model's name has a space.


def covariate_column(name: str) -> str:
    return f"covariate {name}"


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Table:
    """Each column is `(rows,)` or `(members, rows)`.

    Beside `FIELDS` there are "form", "place" for messages, "steady", and "rank", which orders what
    happens at one time. See `moment`.
    """

    columns: dict[str, Any]
    forms: tuple[Form, ...] = static()

    def evaluate(self, formula: Expression, here: Any, values: Any, dtype: DTypeLike) -> Any:
        known = {**values, **{column(title).value: x for title, x in self.columns.items()}}
        read = {name: known[name] for name in formula.names}
        if not is_traced(read, here):
            return evaluate(formula, read, None)
        # In rows of other forms the result may be NaN, and so would its derivative.
        read = {name: jnp.where(here, x, jax.lax.stop_gradient(x)) for name, x in read.items()}
        return evaluate(formula, read, None, jnp, dtype)

    def fields(self, values: Mapping[str, Any], dtype: DTypeLike) -> dict[str, Any]:
        """The columns, with the formulas of each row's form applied."""
        found = dict(self.columns)
        for index, form in enumerate(self.forms):
            here = self.columns["form"] == index
            for field, formula in form.formulas:
                value = self.evaluate(formula, here, values, dtype)
                found[field] = _xp(here, value, found[field]).where(here, value, found[field])
        return found


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Regimen:
    """All that is done to the members from outside their equations.

    Attributes:
        numbers: Those that are traced, which formulas read by name.
        valid: The checks that could not be made beforehand.
        varying: The covariates that change during a solve.
        steady: Whether any dose starts from its steady state.
        naming: How a message names a dose, from its `place` and its `member`.
    """

    repeating: Table | None = None
    listed: Table | None = None
    numbers: dict[str, Any] = dataclasses.field(default_factory=dict)
    valid: Any = None
    varying: tuple[str, ...] = dataclasses.field(default=(), metadata={"static": True})
    steady: bool = dataclasses.field(default=False, metadata={"static": True})
    naming: str = dataclasses.field(default="dose {place}", metadata={"static": True})

    @property
    def infused(self) -> tuple[str, ...]:
        forms = self.listed.forms if self.listed else ()
        return tuple(dict.fromkeys(form.species for form in forms if form.infuses))

    def rows(self) -> "Regimen":
        """Whether each leaf has a row for each member."""
        tables = jax.tree.map(lambda x: x.ndim > 1, (self.repeating, self.listed))
        found = jax.tree.map(lambda x: np.ndim(x) > 0, self)
        return dataclasses.replace(found, repeating=tables[0], listed=tables[1])


def _xp(*values: Any) -> Any:
    return jnp if is_traced(values) else np


def moment(time: Any, t0: Any) -> Any:
    """Just long enough for the solver to tell two times apart, in the present precision.

    Doses and outputs at one time keep their order by each being put off by `rank` of these.
    """
    least, xp = max(float(jnp.finfo(jnp.result_type(float)).eps), AFTER_EVERYTHING), _xp(time, t0)
    return 16 * least * (xp.abs(xp.where(time < np.inf, time, 0)) + 2 * xp.abs(t0)) + 1e-20


def regimen_of(doses: Sequence[ParsedDose]) -> Regimen:
    numbers: dict[str, Any] = {}
    rows = []
    for index, dose in enumerate(doses):
        formulas, plain = {}, dict(ABSENT)
        for field, value in dose.fields.items():
            if isinstance(value, Expression):
                formulas[field] = value
            elif is_traced(value):
                numbers[f"{field} {index}"] = value
                formulas[field] = ex.name(f"{field} {index}")
            else:
                plain[field] = value
        infuses = "duration" in formulas or bool(np.any(plain["duration"]))
        single = not (dose.steady or "count" in formulas) and np.all(plain["count"] == 1)
        plain |= {"place": dose.place, "steady": dose.steady * (dose.place >= 0), "rank": 0}
        rows.append((single, Form(dose.species, tuple(formulas.items()), infuses), plain))
    singles = [form for single, form, _ in rows if single]
    lists = len(singles) >= _FEWEST_LISTED and len(set(singles)) <= _MOST_LISTED_FORMS
    by_member = any(np.ndim(dose.place) for dose in doses)
    return Regimen(
        repeating=_table([row[1:] for row in rows if not (lists and row[0])]),
        listed=_table([row[1:] for row in rows if lists and row[0]]),
        numbers=numbers,
        steady=any(dose.steady for dose in doses),
        naming="dose {place}" + " of member {member}" * by_member,
    )


def _table(rows: Sequence[tuple[Form, dict[str, Any]]]) -> Table | None:
    if not rows:
        return None
    forms = {form: index for index, form in enumerate(dict.fromkeys(form for form, _ in rows))}
    shape = (*np.shape(rows[0][1]["place"]), len(rows))
    columns = {title: np.empty(shape) for title in (*rows[0][1], "form")}
    for index, (form, plain) in enumerate(rows):
        for title, value in (plain | {"form": forms[form]}).items():
            columns[title][..., index] = value
    columns["form"][columns["place"] < 0] = NO_FORM
    return Table(columns, tuple(forms))


class Ready(NamedTuple):
    regimen: Regimen  # as the solver reads it
    period: Any  # the longest interval of a member's steady doses, or the duration of an infusion
    periodic: Any  # whether any of those repeats


def made_ready(regimen: Regimen, values: Values, t0: Any, dtype: DTypeLike) -> Ready:
    """Checks every dose, and sorts the list."""
    if not (regimen.repeating or regimen.listed):
        return Ready(regimen, 0, False)
    forms = [form for table in (regimen.repeating, regimen.listed) if table for form in table.forms]
    names = {name for form in forms for _, x, *_ in form.formulas + form.limits for name in x.names}
    given = {name: x for name, x in {**values.by_name, **regimen.numbers}.items() if name in names}
    has_rows = any(map(np.ndim, [t0, *given.values()])) or any(jax.tree.leaves(regimen.rows()))

    def by_member(value: Any) -> Any:
        return (jax.lax.stop_gradient(value) if is_traced(value) else value).reshape(-1, 1)

    def own(value: Any) -> Any:
        return value if has_rows else value[0]

    given, start, valid = {name: by_member(x) for name, x in given.items()}, by_member(t0), []
    ready, tables = Ready(regimen, 0, False), {}
    for title in ("repeating", "listed"):
        if (table := getattr(regimen, title)) is None:
            continue
        flat = Table({k: x.reshape(-1, x.shape[-1]) for k, x in table.columns.items()}, table.forms)
        fields = flat.fields(given, dtype)
        valid += _check(flat, fields, given, start, dtype, regimen.naming)
        if title == "listed":
            found = _in_order(flat, fields, start, regimen.infused)
            tables[title] = jax.tree.map(lambda x: x if has_rows and len(x) > 1 else x[0], found)
        elif regimen.steady:
            xp, steady, every = _xp(fields), fields["steady"] != 0, fields["every"]
            period = xp.where(steady, xp.where(every > 0, every, fields["duration"]), 0).max(1)
            ready = Ready(regimen, own(period), own((steady & (every > 0)).any(1)))
    all_valid = functools.reduce(operator.and_, valid) if valid else None
    all_valid = all_valid if all_valid is None or len(all_valid) > 1 else all_valid[0]
    changed = dataclasses.replace(regimen, valid=all_valid, naming="", **tables)
    return ready._replace(regimen=changed)


def _check(
    table: Table, fields: dict[str, Any], values: Any, t0: Any, dtype: DTypeLike, naming: str
) -> list[Any]:
    """Raises for what is known to be wrong, and returns the checks that are traced."""
    xp, checks, numbers = _xp(fields, t0), {}, dict(fields)
    for index, form in enumerate(table.forms):
        here = table.columns["form"] == index
        for name, formula, positive in form.limits:
            value, key = table.evaluate(formula, here, values, dtype), f"{name}/{index}"
            valid = ~here | (value < np.inf) & (value > 0 if positive else value >= 0)
            checks[key], numbers[key] = (valid, "above zero" if positive else "zero or more"), value
    earliest = t0 if xp is np else t0 - tie(0, t0)
    checks |= requirements(fields, fields["steady"] != 0, earliest, xp)
    known = {field: check for field, check in checks.items() if not is_traced(check[0])}
    if fault := first_fault(known, numbers, table.columns["place"]):
        field, value, place, member, wanted = fault
        where = naming.format(place=place, member=member)
        raise ModelError(f"the {field.split('/')[0]} of {where} is {value:g}; it must be ", wanted)
    return [valid.all(1) for field, (valid, _) in checks.items() if field not in known]


def _in_order(table: Table, fields: dict[str, Any], t0: Any, infused: Sequence[str]) -> Table:
    """A row for each start and each end, and then some that never come.

    The column "ends" is 1 for the end of an infusion, or 2 if no other into its species goes on.
    """
    xp, columns = _xp(fields, t0), dict(table.columns)
    # A dose that has been moved by a lag has no place among the rows at its new time.
    columns["rank"] = xp.where(fields["time"] == columns["time"], columns["rank"], 0)
    time = fields["time"] + columns["rank"] * moment(fields["time"], t0)
    for title in ("every", "count", "steady", "place"):
        del columns[title]
    if infused:
        slow = fields["duration"] > 0
        end = xp.where(slow, time + fields["duration"], np.inf)
        time = xp.concatenate([xp.broadcast_to(time, end.shape), end], 1)
        columns = {title: xp.tile(x, (1, 2)) for title, x in columns.items()}
        columns["ends"] = xp.concatenate([0 * slow, 1 + 0 * slow], 1)
        columns["opens"] = xp.concatenate([1 * slow, -1 * slow], 1)
    order = xp.argsort(time, axis=1, stable=True)
    comes = xp.take_along_axis(time, order, 1) < np.inf
    size = order.shape[1] if xp is jnp else int(comes.sum(1).max())
    # Lengths are rounded up to share compiled code.
    padding = (0, 0), (0, max(1 << size.bit_length(), _SHORTEST_LIST) - size)

    def arranged(title: str) -> Any:
        blank = {"time": np.inf, "form": NO_FORM}.get(title, 0)
        values = xp.take_along_axis(xp.broadcast_to(columns[title], order.shape), order, 1)
        return xp.pad(xp.where(comes, values, blank)[:, :size], padding, constant_values=blank)

    found = {title: arranged(title) for title in columns}
    opens = found.pop("opens", None)
    for species in infused:
        numbers = [i for i, form in enumerate(table.forms) if form.species == species]
        here = functools.reduce(operator.or_, (found["form"] == number for number in numbers))
        found["ends"] += here & (found["ends"] == 1) & (xp.cumsum(opens * here, 1) == 0)
    return Table(found, table.forms)
