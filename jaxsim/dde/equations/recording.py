"""A model's function, traced once so that the solver can evaluate it with its own past."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jaxsim.backend import jaxprs
from jaxsim.dde.equations.interpreter import Findings, Interpreter, is_past, types_of
from jaxsim.dde.equations.signals import Reads, Value
from jaxsim.model.errors import ModelError
from jaxsim.model.values import Array, PyTree, is_traced


@jax.custom_jvp
def _without_derivative(lag: jax.Array) -> jax.Array:
    return lag


@_without_derivative.defjvp
def _refuse(primals: PyTree, tangents: PyTree) -> NoReturn:
    raise ModelError(
        "past cannot be differentiated inside the equations; past.derivative(lag) is the "
        "derivative of the state at t - lag"
    )


@jax.jit(static_argnums=1)
def jaxsim_past(lag: jax.Array, size: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Stands for `past` in a trace. Only its name and shapes matter."""
    lag = _without_derivative(lag)
    return jnp.broadcast_to(lag[..., None], (*lag.shape, size)), lag != 0, lag + 0


@jax.jit(static_argnums=1)
def jaxsim_past_derivative(lag: jax.Array, size: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Stands for `past.derivative` in a trace."""
    return jaxsim_past(lag, size)


@dataclass(frozen=True, eq=False)
class Recording:
    """A function of the time, the state and the parameters. What it closed over is passed in.

    What depends on neither the time nor the state is computed once for a solve, by `constants`.
    """

    jaxpr: Jaxpr
    result: PyTree  # a tree of shapes
    tables: Mapping[
        Var, np.ndarray
    ]  # the indexes and gains of sparse products, which are structure
    holds_kinks: bool = False  # whether `min`, `max` and `abs` of the state are switches too

    @functools.cached_property
    def _parts(self) -> tuple[jaxprs.Part, jaxprs.Part]:
        return jaxprs.split(self.jaxpr, 2, lambda each: any(map(is_past, jaxprs.nested([each]))))

    def constants(self, closed: Sequence[jax.Array], params: PyTree) -> list[jax.Array]:
        """What depends only on the parameters and on what the function `closed` over."""
        return jaxprs.interpret(self._parts[0], jax.tree.leaves(params), jaxprs.results_of, closed)

    def __call__(
        self, interpreter: Interpreter, constants: Sequence[jax.Array], time: Array, state: Array
    ) -> tuple[PyTree, Findings]:
        """The function's result, and the switches and signals that it met."""
        interpreter.holds_kinks = self.holds_kinks
        given = zip(map(jnp.asarray, (time, state)), (Reads.TIME, Reads.STATE), strict=True)
        arguments = [Value(array, reads, moves=True) for array, reads in given]
        within = self._parts[1]
        pairs = zip(within.constvars, constants, strict=True)
        known: list[Any] = [self.tables.get(*pair) for pair in pairs]
        results = interpreter.run(within, arguments, known)
        arrays = [jnp.asarray(result.array) for result in results]
        tree = jax.tree.unflatten(jax.tree.structure(self.result), arrays)
        return tree, interpreter.findings(results)

    def fingerprint(self) -> tuple[object, ...]:
        """Equal for two traces that compute the same thing from the same inputs."""
        rules = [_own_derivatives(x) for x in jaxprs.nested(self.jaxpr.eqns) if _has_own_rule(x)]
        return *_text_and_numbers(self.jaxpr, self.tables.values()), *rules


def _text_and_numbers(jaxpr: Jaxpr, constants: Iterable[Array]) -> tuple[str | bytes, ...]:
    equations = list(jaxprs.nested(jaxpr.eqns))
    atoms = [*(atom for each in equations for atom in each.invars), *jaxpr.outvars]
    tables = [*(atom.val for atom in atoms if isinstance(atom, Literal)), *constants]
    for equation in equations:
        tables += [c for each in equation.params.values() for c in getattr(each, "consts", ())]
    return str(jaxpr), *(np.asarray(table).tobytes() for table in tables)


def _has_own_rule(equation: JaxprEqn) -> bool:
    if equation.primitive.name != "custom_jvp_call":
        return False
    source = jaxprs.opened(equation.params["call_jaxpr"]).debug_info.func_filename
    return source != __file__ and not jaxprs.is_from_jax(equation.params["call_jaxpr"])


def _own_derivatives(equation: JaxprEqn) -> tuple[object, ...]:
    """The fingerprints of a `custom_jvp`'s first two derivatives, which a jaxpr only names."""
    operands = types_of(equation.invars)
    fixed = equation.params["num_consts"]
    moving = [i for i, x in enumerate(operands) if i >= fixed and x.dtype.kind == "f"]

    def derivative(order: int, given: Sequence[jax.Array]) -> list[jax.Array]:
        if not order:
            return [x for x in jaxprs.results_of(equation, given) if x.dtype.kind == "f"]

        def lower(*changed: jax.Array) -> list[jax.Array]:
            merged = dict(enumerate(given)) | dict(zip(moving, changed, strict=True))
            return derivative(order - 1, list(merged.values()))

        point = [given[i] for i in moving]
        return jax.jvp(lower, point, point)[1]

    found: list[object] = []
    # A rule may refuse, which matters only once a derivative is wanted.
    with contextlib.suppress(Exception):
        for order in (1, 2):
            jaxpr, closed, _ = jaxprs.trace(functools.partial(derivative, order), operands)
            found += [_text_and_numbers(jaxpr, closed)]
    return tuple(found)


def record(function: Callable[..., object], *examples: PyTree) -> tuple[Recording, list[Any]]:
    """The trace, and the arrays that it closed over, which may be NumPy's until a solve begins."""
    jaxpr, closed, result = jaxprs.trace(function, *examples)
    picked, structure = set[Var](), set[Var]()
    for equation in jaxpr.eqns:
        operands = jaxprs.variables(equation.invars)
        if equation.primitive.name == "gather":
            picked.update(equation.outvars)
            structure.update(jaxprs.variables(equation.invars[1:]))
        elif equation.primitive.name == "mul" and picked.intersection(operands):
            structure.update(operands)
    pairs = zip(jaxpr.constvars, closed, strict=True)
    tables = {var: np.asarray(x) for var, x in pairs if var in structure and not is_traced(x)}
    return Recording(jaxpr, result, tables), closed
