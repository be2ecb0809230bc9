"""What is predicted for a row: one of the model's quantities, or a formula of them."""

import re
from collections.abc import Iterable, Sequence

import jax.numpy as jnp
import numpy as np

from jaxsim.dde.equations.systems import problem_for
from jaxsim.dde.solving import system_for
from jaxsim.model import expression as ex
from jaxsim.model.dde import DDE
from jaxsim.model.errors import Argument, ModelError, require_known
from jaxsim.model.evaluation import evaluate
from jaxsim.model.expression import Expression
from jaxsim.model.network import Network
from jaxsim.model.parsing import parse
from jaxsim.model.values import Array, array_module, shape_of
from jaxsim.results import access
from jaxsim.results.result import Solution

Output = str | Expression


def output_names(model: Network | DDE) -> list[str]:
    """The quantities that change and are single numbers, and `[S]` for each concentration."""
    system = system_for(model)
    columns = problem_for(system, jnp.result_type(float))[0].columns
    names = [name for name, shape in columns.shapes if not shape and name not in system.internal]
    return names + [f"[{name}]" for name in getattr(model, "compartments", ())]


def read_output(model: Network | DDE, text: str) -> Output:
    """One of the model's names, or a formula of them, in which `[S]` is a concentration."""
    system, names = system_for(model), output_names(model)
    if text in names:
        return text
    known = [*names, *(name for name in system.parameters if not shape_of(system.declared[name]))]
    concentrations = {}

    def as_name(bracketed: re.Match[str]) -> str:
        name = f"concentration__{bracketed[1]}"
        concentrations[name] = ex.name(f"[{bracketed[1]}]")
        return f" {name} "

    plain = re.sub(r"\[\s*(\w+)\s*\]", as_name, text)
    try:
        formula = parse(plain, [*known, *concentrations], Argument("outputs"))
    except ModelError as error:
        raise ModelError(error.message.edited(lambda part: part.replace(plain, text))) from None
    formula = ex.substitute(formula, concentrations)
    require_known(sorted(formula.names), known, "name", Argument("outputs"))
    if "delay" in formula.operators:
        raise ModelError(Argument("outputs"), f": {text!r} reads the past; make it a rule")
    return formula


def read_at(solutions: Sequence[Solution], outputs: Sequence[Output], place: Array) -> Array:
    """A column for each output, at these places among the members' times laid end to end.

    Outside tracing it is worked out on the host, where a new number of rows compiles nothing.
    """
    xp = array_module(solutions, place)

    def picked(parts: Iterable[Array]) -> Array:
        return xp.concatenate([xp.asarray(part).ravel() for part in parts])[place]

    def paths(solution: Solution, name: str) -> Array:
        if name[0] == "[":
            volume = access.model_names(solution).volume_of(name[1:-1])
            return paths(solution, name[1:-1]) / paths(solution, volume)
        if name in solution.names:
            return access.host_paths(solution, [name])[name] if xp is np else solution[name]
        return xp.broadcast_to(xp.reshape(solution.params[name], (-1, 1)), solution.times.shape)

    def read(output: Output) -> Array:
        if isinstance(output, str):
            return picked(paths(solution, output) for solution in solutions)
        values, times = {x: read(x) for x in output.names}, picked(x.times for x in solutions)
        found = evaluate(output, values, times, xp, jnp.result_type(float))
        return xp.broadcast_to(found, place.shape)

    with np.errstate(all="ignore"):
        # An output has no value or derivative where a member failed, whatever names it reads.
        failed = picked(map(access.nan_after_failure, solutions))
        return xp.stack([read(output) + failed for output in outputs], -1)
