"""Evaluating a jaxpr one equation at a time, for engines that look inside users' functions."""

import contextlib
import functools
import gc
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jax.typing import ArrayLike

from jaxsim.model.values import Array, PyTree, full_precision

Tree = TypeVar("Tree")
Value = TypeVar("Value")
# An operand or a result of an equation.
Atom = Var | Literal
# Gives the jitted function that stands in for an equation, or None to leave the equation alone.
Replacement = Callable[[JaxprEqn], Callable[..., jax.Array] | None]

# The functions of JAX that engines treat whole, and the shapes of arguments that they accept.
_KNOWN: dict[str, list[tuple[int, ...]]] = {
    "floor_divide": [(), ()],
    "interp": [(), (2,), (2,)],
    "polyval": [(2,), ()],
    "remainder": [(), ()],
    "searchsorted": [(2,), ()],
}


class Part(NamedTuple):
    """Some of a jaxpr's equations, which `interpret` can run."""

    constvars: Sequence[Var]
    invars: Sequence[Var]
    eqns: Sequence[JaxprEqn]
    outvars: Sequence[Atom]


@overload
def opened(closed: Jaxpr | ClosedJaxpr) -> Jaxpr: ...
@overload
def opened(closed: Part) -> Part: ...
def opened(closed: Jaxpr | ClosedJaxpr | Part) -> Jaxpr | Part:
    """The jaxpr in a closed one. Newer JAX has one class for both."""
    return closed if isinstance(closed, Jaxpr | Part) else closed.jaxpr


def array_type(atom: Atom) -> ShapedArray:
    """The shape and dtype of an atom that stands for an array, and not for a token or the like."""
    return cast(ShapedArray, atom.aval)


def variables(atoms: Iterable[Atom]) -> list[Var]:
    """The atoms that are not literal numbers."""
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def downstream(
    equations: Sequence[JaxprEqn],
    sources: Iterable[Var],
    is_source: Callable[[JaxprEqn], bool] = lambda equation: False,
) -> set[Var]:
    """The variables that depend on some others, or on the results of some equations."""
    reached = set(sources)
    for equation in equations:
        if is_source(equation) or not reached.isdisjoint(variables(equation.invars)):
            reached.update(equation.outvars)
    return reached


def split(jaxpr: Jaxpr, changing: int, stays: Callable[[JaxprEqn], bool]) -> tuple[Part, Part]:
    """What can be computed ahead of a loop, and the rest, whose constants are the first's results.

    The first `changing` arguments change in the loop. So do the results of what `stays` in it.
    """

    def kept(equation: JaxprEqn) -> bool:
        return bool(equation.effects) or stays(equation)

    first, others = jaxpr.invars[:changing], jaxpr.invars[changing:]
    moving = downstream(jaxpr.eqns, first, kept)
    fixed = downstream(jaxpr.eqns, [*jaxpr.constvars, *others]) - moving
    needed, within = dict.fromkeys(variables(jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        wanted = kept(equation) or any(each in needed for each in equation.outvars)
        if wanted and fixed.isdisjoint(equation.outvars):
            within.append(equation)
            needed |= dict.fromkeys(variables(equation.invars))
    passed = [each for each in needed if each in fixed]
    ahead = [each for each in jaxpr.eqns if not kept(each) and moving.isdisjoint(each.outvars)]
    return (
        Part(jaxpr.constvars, others, ahead, passed),
        Part(passed, first, within[::-1], jaxpr.outvars),
    )


@contextlib.contextmanager
def quickly() -> Iterator[None]:
    """For tracing an engine, which makes objects and equations by the hundred thousand.

    Python would search all of them for garbage again and again, and JAX would note the call stack
    of each. Together that is a quarter of the time.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with source_info_util.user_context(source_info_util.current().traceback):
            yield
    finally:
        if was_collecting:
            gc.enable()


def trace(function: Callable[..., object], *examples: object) -> tuple[Jaxpr, list[Array], PyTree]:
    """The jaxpr of a user's function, the arrays that it closed over, and its result's shapes."""
    with full_precision():
        # A new function each time, or JAX would reuse a trace that closed over other values.
        closed, result = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*examples)
    # While JAX's version of a NumPy array lives, it stands for that array in either precision.
    consts = [c if isinstance(c, jax.Array) else np.array(c) for c in closed.consts]
    return opened(closed), consts, result


def trace_plainly(function: Callable[..., object], *examples: object) -> tuple[ClosedJaxpr, PyTree]:
    """A closed jaxpr with only such primitives as XLA is given, and its result's shapes."""
    with full_precision():
        traced = jax.jit(lambda *x: function(*x)).trace(*examples)
        return traced.lojax.jaxpr, traced.out_info


def interpret(
    closed: Jaxpr | ClosedJaxpr | Part,
    arguments: Sequence[Value],
    rule: Callable[[JaxprEqn, list[Value]], Sequence[Value]],
    consts: Sequence[Value] | None = None,
    literal: Callable[[ArrayLike, np.dtype], Value] | None = None,
) -> list[Value]:
    """Evaluate a jaxpr on values of any kind, such as intervals or pieces of C++.

    `rule` gives an equation's results from its operands. `literal` makes a value of a number that
    is written in the jaxpr, which otherwise stays as it is.
    """
    jaxpr = opened(closed)
    given = [*(getattr(closed, "consts", ()) if consts is None else consts), *arguments]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def read(atom: Atom) -> Value:
        if not isinstance(atom, Literal):
            return values[atom]
        return literal(atom.val, array_type(atom).dtype) if literal else atom.val

    for equation in jaxpr.eqns:
        results = rule(equation, [read(atom) for atom in equation.invars])
        values.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def bind(equation: JaxprEqn, *operands: object, **changes: object) -> Any:
    """Apply an equation's primitive, with `changes` to its parameters: an array, or a list."""
    params = equation.primitive.get_bind_params({**equation.params, **changes})
    with equation.ctx.manager:
        return equation.primitive.bind(*operands, **params)


def results_of(equation: JaxprEqn, operands: Sequence[object]) -> list[jax.Array]:
    """The `rule` with which `interpret` evaluates a jaxpr as JAX does."""
    results = bind(equation, *operands)
    return results if equation.primitive.multiple_results else [results]


def _signature(equation: JaxprEqn) -> tuple[object, ...]:
    """What two equations share if they come from one function of JAX's."""
    if equation.primitive.name != "jit":
        return equation.primitive.name, *(type(each) for each in equation.params.values())
    return opened(equation.params["jaxpr"]).debug_info.func_filename, equation.params["name"]


@functools.cache
def _known_functions() -> dict[tuple[object, ...], str]:
    """Learnt by tracing each, since JAX's inner names and forms change between its versions."""
    known = {}
    for name, shapes in _KNOWN.items():
        examples = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
        equations = trace(getattr(jnp, name), *examples)[0].eqns
        if len(equations) == 1:
            known[_signature(equations[0])] = f"jnp.{name}"
    return known


def is_from_jax(closed: ClosedJaxpr) -> bool:
    """Whether it was traced from one of JAX's own functions."""
    source = opened(closed).debug_info.func_filename
    return source is not None and Path(source).is_relative_to(Path(jax.__file__).parent)


def name_of(equation: JaxprEqn) -> str:
    """The primitive's name, or that of the function of JAX's own that it calls."""
    signature = _signature(equation)
    if signature in _known_functions():
        return _known_functions()[signature]
    if equation.primitive.name == "jit" and is_from_jax(equation.params["jaxpr"]):
        return "jnp." + equation.params["name"].lstrip("_")
    return equation.primitive.name


def scan_counts(equation: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are the same at each turn, and how many it carries."""
    params = equation.params
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    fixed, carried, _ = params["ft_in"].unpack()
    return len(fixed), len(carried)


def rewritten(jaxpr: Jaxpr, change: Callable[[JaxprEqn], JaxprEqn]) -> Jaxpr:
    """The jaxpr with `change` made to each equation, in its functions, loops and branches too."""

    # What is shared stays shared and what is unchanged stays itself, or JAX would lower each anew.
    done: dict[int, Any] = {}

    def within(param: Value) -> Value:
        if id(param) not in done:
            done[id(param)] = rebuilt(param)
        return done[id(param)]

    def rebuilt(param: object) -> object:
        if isinstance(param, Jaxpr):
            equations = [changed(equation) for equation in param.eqns]
            return param if _same(equations, param.eqns) else param.replace(eqns=equations)
        if isinstance(param, ClosedJaxpr):
            inner = within(opened(param))
            return param if inner is opened(param) else param.replace(jaxpr=inner)
        if type(param) is tuple and not _same(parts := tuple(map(within, param)), param):
            return parts
        return param

    def changed(equation: JaxprEqn) -> JaxprEqn:
        params = {name: within(param) for name, param in equation.params.items()}
        same = _same(params.values(), equation.params.values())
        return change(equation if same else equation.replace(params=params))

    return within(jaxpr)


def _same(first: Iterable[object], second: Iterable[object]) -> bool:
    return all(map(operator.is_, first, second))


def with_replacements(compute: Callable[[], Tree], replacement: Replacement) -> Tree:
    """`compute()`, in which each equation with a `replacement` calls that jitted function."""

    @functools.cache
    def call_of(function: Callable[..., jax.Array], *operands: object) -> JaxprEqn:
        return jax.make_jaxpr(function)(*operands).eqns[0]

    def change(equation: JaxprEqn) -> JaxprEqn:
        if (function := replacement(equation)) is None:
            return equation
        call = call_of(function, *(atom.aval for atom in equation.invars))
        return call.replace(invars=equation.invars, outvars=equation.outvars)

    jaxpr, consts, shapes = trace(compute)
    results = jax.core.eval_jaxpr(rewritten(jaxpr, change), consts)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def nested(equations: Sequence[JaxprEqn]) -> Iterator[JaxprEqn]:
    """The equations, and all those in the functions, loops and branches that they call."""
    for equation in equations:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from nested(inner.eqns)
