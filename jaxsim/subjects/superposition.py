"""Keeps the initial values of a subject to whom a steady state is added (SS = 2).

The run-in that finds a steady state forgets the initial values y0. Without its doses it would
have ended at u, and with them it ends at s. So the doses have added s - u, and the subject is to
start from y0 + (s - u). That is a bolus of y0 - u at the end of the run-in.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.dde.equations.systems import problem_for
from jaxsim.dde.solving import Options, solve_model, system_for
from jaxsim.dosing.table import NO_FORM, DoseTable, Form
from jaxsim.model import expression as ex
from jaxsim.model.dde import DDE
from jaxsim.model.errors import ModelError
from jaxsim.model.network import Network
from jaxsim.model.values import Array, array_module, is_traced, magnitude
from jaxsim.results import access

_AT_REST = 1e-4  # of a state's size


def keeping_initial_values(model: Network | DDE, options: Options, adds: Array) -> DoseTable:
    """The doses of `options`, with that bolus for the members that `adds` marks."""
    system, table, t0 = system_for(model), options.doses, options.t0[:, None]
    assert isinstance(table, DoseTable)
    xp = array_module(table, t0, adds)
    shapes = {name: shape for name, shape in system.states.shapes if name not in system.internal}

    def undosed(runs_in: Array) -> dict[str, Array]:
        columns = dict.fromkeys(table.columns, 0 * t0)
        columns |= {"time": t0, "count": 0 * t0 + 1, "steady": 1.0 * runs_in[:, None]}
        columns["every"] = xp.maximum(table.columns["every"].max(1, keepdims=True), 1)
        own = dataclasses.replace(
            options,
            doses=DoseTable(columns, (Form(table.forms[0].species),), repeating=1, steady=True),
            progress=None,
            method=options.method if isinstance(options.method, str) else "auto",
        )
        solution = solve_model(model, t0, own)
        paths = solution if is_traced(solution) else access.host_paths(solution, list(shapes))
        return {name: paths[name][:, 0] for name in shapes}

    initial, rest = undosed(0 * adds), undosed(adds)
    # A bolus can restore neither an array nor the history that a delay reads.
    reads_past = problem_for(system, jnp.result_type(float))[0].reads_past
    lost: Array = np.zeros(len(adds), bool)
    for name, shape in shapes.items():
        if shape or reads_past:
            start, end = lax.stop_gradient((initial[name], rest[name]))
            moves = magnitude(start - end) > _AT_REST * magnitude(end) + 1e-12
            if not is_traced(moves) and moves.any():
                raise ModelError(
                    f"SS = 2 would add a steady state to a subject whose {name!r} does not start "
                    "at rest, which a model with delays or arrays cannot do; list the earlier doses"
                )
            lost = lost | moves.reshape(len(adds), -1).any(1)

    names = [name for name, shape in shapes.items() if not shape]
    where = array_module(initial, rest).where
    amounts = {f"lost {x}": where(lost, np.nan, initial[x] - rest[x]) for x in names}
    forms = tuple(Form(x, (("amount", ex.name(f"lost {x}")),)) for x in names)
    form = xp.where(adds[:, None], np.arange(len(names))[None], NO_FORM)
    columns = {
        "time": xp.where(adds[:, None], t0, np.inf),
        "count": np.ones(()),
        "form": form,
        "place": table.columns["place"][:, :1],
    }
    return table.joined(DoseTable(columns, forms, numbers=dict(amounts)))
