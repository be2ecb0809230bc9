"""`predict`: a model's outputs at each row of a dosing table, and their plot."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxsim import api
from jaxsim.backend.devices import away_from_tpu, tracing
from jaxsim.dde.equations.systems import problem_for
from jaxsim.dde.solving import MAX_STEPS, system_for
from jaxsim.dosing.routes import Dosed
from jaxsim.ensemble.progress import Progress, shown_progress
from jaxsim.model.dde import DDE
from jaxsim.model.doses import Dose, Route
from jaxsim.model.errors import Argument, ModelError, SimulationError
from jaxsim.model.network import Network
from jaxsim.model.values import is_traced
from jaxsim.readers.tables.measurements import read_dosing_table
from jaxsim.readers.tables.nonmem import Records
from jaxsim.readers.tables.sheets import Sheet
from jaxsim.subjects.cohort import Cohort, assemble
from jaxsim.subjects.covariates import RULES, RuleNeededError
from jaxsim.subjects.groups import Group
from jaxsim.subjects.options import SolverOptions, SubjectDoses, TableOptions, TableSource
from jaxsim.subjects.outputs import Output, output_names, read_output

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

RTOL = 1e-6
_CURVE_POINTS, _MOST_DRAWN, _MOST_NAMED, _MOST_PANELS = 1024, 100, 10, 6
_TRACED = (
    "predict returns a table, so it cannot run under jit, grad or vmap; loss_function and solve can"
)


def predict(
    model: Network | DDE,
    table: TableSource,
    *,
    dosed: Dosed | None = None,
    outputs: Sequence[str] | Mapping[str, str] | None = None,
    covariates: Sequence[str] | Mapping[str, str] | None = None,
    covariate_rule: str | None = None,
    params: Mapping[str, object] | None = None,
    initial: Mapping[str, object] | None = None,
    columns: Mapping[str, str] | None = None,
    doses: SubjectDoses | None = None,
    t0: float | None = 0,
    method: str = "auto",
    rtol: float = RTOL,
    atol: float | Mapping[str, float] | None = None,
    max_step: float | None = None,
    max_steps: int = MAX_STEPS,
    progress: Progress | bool | None = None,
) -> "pandas.DataFrame":
    """The table, row for row, with a column for each output. It is solved in double precision.

    Args:
        model: A `DDE`, or a `Network`, whose mean field is solved.
        table: The path of a CSV, TSV or xlsx file, or a DataFrame, with NONMEM's columns.
        dosed: Where the doses go: a species, a `Route`, or a mapping from each `CMT` to one.
        outputs: The model's names or formulas of them, or a mapping from a title to each. By
            default, all that changes. A column that had such a title gains " (table)".
        covariates: The parameters that the columns of the same names set, or a mapping from titles
            to parameters.
        covariate_rule: With "nonmem" a row's value holds over the interval that ends at the row,
            and with "monolix" over the one that starts there. It is needed where the two differ.
        params: For each parameter, one value, an array with one for each subject in the order of
            the table, or a mapping by subject.
        initial: Initial values, likewise.
        columns: The column that has each role, where its title does not say.
        doses: Further doses: a list of `Dose` for all subjects, or a mapping of lists by subject.
        t0: The start time. With None, each subject starts at its first row.
        method: As for `solve`, like `rtol`, `atol`, `max_step`, `max_steps` and `progress`.

    Examples:
        A dose of 100 at its steady state, with a half-life as long as the interval:

        >>> import pandas
        >>> body = js.Network({"A": 0}, [js.Reaction("A ->", rate=np.log(2) / 12)])
        >>> table = pandas.DataFrame({"time": [0, 12], "amt": [100, 0], "ss": [1, 0], "ii": 12})
        >>> js.predict(body, table, dosed="A")["A"].round(3).tolist()
        [200.0, 100.0]
    """
    options = TableOptions.among(locals())
    with away_from_tpu("predict"), jax.enable_x64(True):
        return prepare_prediction(model, table, options).as_table(table, progress)


@dataclasses.dataclass(frozen=True)
class Prediction:
    """A table that has been read and checked, ready to be solved for its rows or a plot."""

    records: Records
    cohort: Cohort
    outputs: dict[str, Output]
    solver: SolverOptions
    values: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)  # by subject

    def curves(self, cohort: Cohort, progress: Progress | None = None) -> np.ndarray:
        """The outputs at each of a cohort's places."""
        outputs = list(self.outputs.values())
        try:
            found, _ = cohort.predict(outputs, self.values, self.solver, True, progress)
        except SimulationError as error:
            subject, cause = cohort.cause(error, self.records.subjects)
            opening = f"subject {subject}" if subject else "the solve"
            raise SimulationError(
                opening, cause, replicate=int(cohort.subject[error.replicate or 0])
            ) from None
        return np.asarray(found)

    def placed(
        self, given: TableSource, found: np.ndarray
    ) -> tuple["pandas.DataFrame", np.ndarray]:
        """The `given` table, and what was `found` for each record in the order of its rows."""
        import pandas

        sheet, rows = self.records.sheet, self.records.row
        if isinstance(given, pandas.DataFrame):
            frame, rows = given, np.array(sheet.row_numbers)[rows] - 2
        else:
            frame = pandas.DataFrame({title: _column(sheet, title) for title in sheet.columns})
        values = np.full((len(frame), len(self.outputs)), np.nan)
        values[rows] = found
        return frame, values

    def as_table(self, given: TableSource, progress: Progress | bool | None) -> "pandas.DataFrame":
        """The `given` table, with a column for each output."""
        with shown_progress(progress or False, self.cohort.model.name) as report:
            frame, values = self.placed(given, self.curves(self.cohort, report))
        sheet = self.records.sheet
        frame = frame.rename(columns={title: f"{title} (table)" for title in self.outputs})
        frame[list(self.outputs)] = values
        used = {*self.records.roles.values(), *self.records.covariate_titles}
        ignored = ", ".join(repr(title) for title in sheet.columns if title not in used)
        frame.attrs["notes"] = list(sheet.notes)
        if ignored:
            frame.attrs["notes"].append(f"Columns not used: {ignored}.")
        return frame

    def plot(self, titles: Sequence[str] | None = None) -> "Figure":
        """A panel for each output, with a curve for each of the first hundred subjects."""
        import matplotlib.pyplot as plt

        cohort, subjects = self.cohort.densely(_CURVE_POINTS), self.records.subjects
        shown, few = titles or list(self.outputs)[:_MOST_PANELS], len(subjects) <= _MOST_NAMED
        drawn = self.curves(cohort).reshape(*cohort.times.shape, -1)
        size = 8, 0.6 + 2.6 * len(shown)
        figure, panels = plt.subplots(len(shown), figsize=size, layout="constrained", squeeze=False)
        for title, axes in zip(shown, panels[:, 0], strict=True):
            lines = {}
            for times, values, subject in zip(cohort.times, drawn, cohort.subject, strict=True):
                if subject < _MOST_DRAWN:
                    style = {"color": f"C{subject}", "linewidth": 1.5 if few else 0.6}
                    curve = values[:, list(self.outputs).index(title)]
                    (lines[subjects[subject].replace("$", r"\$")],) = axes.plot(
                        times, curve, **style
                    )
            if few and subjects[1:]:
                axes.legend(lines.values(), lines, title="subject", frameon=False)
            axes.set_title(title, parse_math=False)
            axes.spines[["top", "right"]].set_visible(False)
        axes.set_xlabel("time")
        part = f": the first {_MOST_DRAWN} subjects" if len(subjects) > _MOST_DRAWN else ""
        figure.suptitle(cohort.model.name + part, parse_math=False)
        return figure


def prepare_prediction(
    model: Network | DDE, table: TableSource, options: TableOptions
) -> Prediction:
    """Read the table, and check the options against it and the model."""
    if is_being_traced(model, vars(options)):
        raise ModelError(_TRACED)
    names = output_names(api.continuous(model))
    outputs = options.outputs
    if outputs is None:
        outputs = [name for name in names if name[0] != "["]
    pairs = outputs.items() if isinstance(outputs, Mapping) else ((x, x) for x in outputs)
    if not (read := {title: read_output(model, text) for title, text in pairs}):
        raise ModelError(Argument("outputs"), " is empty; leave it out to have every quantity")
    records = read_dosing_table(table, options.columns, options.covariate_columns)

    def by_rule(rule: str | None) -> Prediction:
        ruled = dataclasses.replace(records, covariate_rule=rule)
        cohort = assemble(model, ruled, options).padded(Group.with_spare_times)
        return Prediction(ruled, cohort, read, options.solver)

    try:
        return by_rule(options.covariate_rule)
    except RuleNeededError:
        # They may yet agree, as they do if a covariate changes only before the first dose.
        both = [by_rule(rule) for rule in RULES]
        first, second = (each.curves(each.cohort) for each in both)
        if not np.allclose(first, second, 10 * min(options.rtol or RTOL, RTOL), 0, equal_nan=True):
            raise
        return both[1]


def is_being_traced(model: Network | DDE, *arguments: object) -> bool:
    """Whether the call is under `jit`, or the model or an argument is under `grad` or `vmap`."""
    if tracing() or _holds_tracers(*arguments):
        return True
    system = system_for(api.continuous(model))
    closed_over = problem_for(system, jax.numpy.result_type(float))[1]
    return _holds_tracers(system.declared, closed_over)


def _holds_tracers(*arguments: object) -> bool:
    leaves = jax.tree.leaves(arguments, lambda each: isinstance(each, Mapping))
    return any(
        _holds_tracers(*(leaf if isinstance(leaf, Mapping) else vars(leaf)).values())
        if isinstance(leaf, Mapping | Route | Dose)
        else is_traced(leaf)
        for leaf in leaves
    )


def _column(sheet: Sheet, title: str) -> np.ndarray:
    """As numbers if all that is filled in are, and otherwise as text."""
    labels, filled = sheet.labels(title), sheet.filled(title)
    try:
        numbers = sheet.numbers(title, filled)
    except ModelError:
        return labels
    if (
        len(np.unique(numbers[filled])) < len(np.unique(labels[filled]))
        and "id" in title.casefold()
    ):
        return labels  # Subject 1.10 is not subject 1.1.
    whole = filled.all() and (numbers % 1 == 0).all() and (abs(numbers) < 2**53).all()
    return numbers.astype(int) if whole else numbers
