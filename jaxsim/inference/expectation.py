"""`expectation`: a stochastic mean as a JAX function, whose derivative is a sound estimate."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from numpy.typing import ArrayLike

from jaxsim.backend.devices import tracing
from jaxsim.ensemble.options import RunOptions
from jaxsim.inference.differences import coupled_slope
from jaxsim.inference.likelihood_ratio import scored, unseen
from jaxsim.inference.quantity import Quantity, read_quantity
from jaxsim.model.doses import Dose, Doses
from jaxsim.model.errors import ModelError
from jaxsim.model.network import Network
from jaxsim.model.values import Array, PyTree, as_numbers, is_traced, read_overrides
from jaxsim.network.table import choose_algorithm


def expectation(
    model: Network,
    times: ArrayLike,
    of: str,
    *,
    key: jax.Array,
    replicates: int | range = 1000,
    params: Mapping[str, ArrayLike] | None = None,
    initial: Mapping[str, ArrayLike] | None = None,
    doses: Doses | None = None,
    t0: ArrayLike = 0,
    precision: str = "single",
    capacity: int | None = None,
) -> jax.Array:
    """The mean over replicates at each time, which JAX can differentiate by `params` and `initial`.

    The derivative by all that propensities read comes from one run, by the likelihood ratio, and
    has no bias. That cannot see an initial count, nor what a delay, burst, dose, event or
    comparison reads. Those are found as in `sensitivity`, and are refused under `jit` or `vmap`.
    So is a rate of zero, except that there its derivative is NaN.

    Args:
        model: A `Network`.
        times: The output times, in increasing order and not before `t0`.
        of: A species, or a formula such as `"P^2"` or `"P > 100"`.
        key: A JAX key. In training, give each step a new one.
        replicates: How many.
        params: Parameter values, as in `simulate`.
        initial: Initial counts, likewise.
        doses: Boluses. To differentiate by a dose's time or amount, give it as a parameter's name.
        t0: The start time.
        precision: "single" or "double", for the arithmetic. Under `jit`, the derivative of a run
            with over 4 million events in a replicate needs "double", and is otherwise NaN.
        capacity: The most completions that each delayed reaction may have pending, as in
            `simulate`. Under `jit` a replicate that fails makes the result NaN.

    Examples:
        Births at the rate k have the mean k t:

        >>> births = js.Network({"X": 0}, [js.Reaction("-> X", rate="k")], {"k": 1})
        >>> def mean(k):
        ...     key = jax.random.key(0)
        ...     return js.expectation(births, [2], "X", params={"k": k}, key=key)[0]
        >>> [round(float(each)) for each in jax.value_and_grad(mean)(5.0)]
        [10, 2]
    """
    options = RunOptions(key, replicates, precision=precision, capacity=capacity)
    quantity = read_quantity(model, times, of, options)
    definition = quantity.definition
    read_overrides(params, initial, definition.parameters, definition.species, definition.rules)
    declared = {name: value for name, value in definition.start.items() if is_traced(value)}
    values: PyTree = {**declared, **(params or {}), **(initial or {})}
    values = {name: jnp.asarray(x) if is_traced(x) else x for name, x in values.items()}
    # What is traced must be an argument of the function that has the rule, and not closed over.
    traced = {name: value for name, value in values.items() if is_traced(value)}
    others, with_others = _traced_parts((times, t0, key, doses))

    def restored(traced: Mapping[str, Array], others: Sequence[Array]) -> Quantity:
        times, t0, key, doses = with_others(others)
        own = dataclasses.replace(options, key=key, doses=doses, t0=t0)
        return Quantity(model, times, quantity.of, own).with_values({**values, **traced})

    @jax.custom_jvp
    def mean(traced: Mapping[str, Array], others: Sequence[Array]) -> jax.Array:
        return _mean(restored(traced, others))

    def rule(primals: PyTree, tangents: PyTree) -> tuple[jax.Array, jax.Array]:
        if not all(isinstance(each, SymbolicZero) for each in tangents[1]):
            raise ModelError(
                "expectation has derivatives by params and initial, not by times, t0 or doses. "
                "Give a dose's time or amount as the name of a parameter"
            )
        moving = {x: y for x, y in tangents[0].items() if not isinstance(y, SymbolicZero)}
        return _with_derivative(restored(*primals), primals[0], moving)

    mean.defjvp(rule, symbolic_zeros=True)
    return mean(traced, others) if traced or others else _mean(restored({}, []))


def _traced_parts(tree: PyTree) -> tuple[list[Array], Callable[[Sequence[Array]], PyTree]]:
    """The traced arrays in a tree and in its doses, and a function to put others in their place."""

    def mapped(change: Callable[[object], object], tree: PyTree) -> PyTree:
        return jax.tree.map(
            lambda x: Dose(**mapped(change, vars(x))) if isinstance(x, Dose) else change(x), tree
        )

    leaves = jax.tree.leaves([vars(x) if isinstance(x, Dose) else x for x in jax.tree.leaves(tree)])

    def with_others(others: Sequence[Array]) -> PyTree:
        left = iter(others)
        return mapped(lambda x: next(left) if is_traced(x) else x, tree)

    return [*filter(is_traced, leaves)], with_others


def _is_known(quantity: Quantity) -> bool:
    """Whether the run's results will be numbers, which they are not under `jit` or `vmap`."""
    options = quantity.options
    given = (
        quantity.times,
        options.t0,
        options.key,
        options.doses,
        options.params,
        options.initial,
    )
    return not (tracing() or _traced_parts(given)[0])


def _running(quantity: Quantity) -> contextlib.AbstractContextManager[object]:
    """A run of known numbers is taken out of the caller's `grad`, as if that were not there."""
    return jax.core.eval_context() if _is_known(quantity) else contextlib.nullcontext()


def _mean(quantity: Quantity) -> jax.Array:
    with _running(quantity):
        return jnp.asarray(quantity.along(quantity.run()).mean(0), float)


def _with_derivative(
    quantity: Quantity, values: Mapping[str, Array], tangents: Mapping[str, Array]
) -> tuple[jax.Array, jax.Array]:
    """The mean and its tangent: by the likelihood ratio where that sees all, or else by pairs."""
    roles, request = unseen(quantity), quantity.request()
    hidden = {
        name: roles[min(read)]
        for name in tangents
        if (read := roles.keys() & quantity.moved_by([name]))
    }

    def require_differences(name: str) -> None:
        if not _is_known(quantity) or name in request.values.batched:
            raise ModelError(
                f"{name!r} acts through {hidden[name]}, so its derivative needs a difference "
                "whose step is chosen from the results. That cannot be done under jit or vmap, "
                "or for a value in each replicate; call jax.grad alone, or jaxsim.sensitivity"
            )

    for name in hidden:
        require_differences(name)
    mean, tangent = None, jnp.zeros(len(request.times))
    if seen := [name for name in tangents if name not in hidden]:
        with _running(quantity):
            found = scored(quantity, quantity.moved_by(seen))
        hidden |= {x: "a propensity of zero" for x in seen if found.blind & quantity.moved_by([x])}
        if seen := [name for name in seen if name not in hidden]:
            point = {name: jnp.asarray(as_numbers(values[name], name), float) for name in seen}
            direction = {name: tangents[name].astype(float) for name in seen}
            tangent = jax.jvp(found.linear, (point,), (direction,))[1]
        # A table takes other paths, and the value should not change by being differentiated.
        if choose_algorithm(quantity.definition, "auto") == "unrolled":
            mean = jnp.asarray(found.mean, float)
    for name in hidden:
        require_differences(name)
        with _running(quantity):
            slope = coupled_slope(quantity, name, quantity.moved_by(hidden)).derivative
        tangent += jnp.asarray(slope, float) * tangents[name]
    return _mean(quantity) if mean is None else mean, tangent
