"""What does not make a run compile again, or compile for longer."""

import jax
import numpy as np
import pytest

import jaxsim as js
from jaxsim.backend import jaxprs

KEY = jax.random.key(0)


def with_idle_species(count):
    idle = {f"S{index}": index for index in range(count)}
    return js.Network({**idle, "X": 0}, [js.Reaction("-> X", rate=9), js.Reaction("X ->", rate=1)])


def test_idle_species_are_reported_and_cost_no_code():
    def equations(count):
        model = with_idle_species(count)
        program = jax.make_jaxpr(lambda key: js.simulate(model, [1], key=key)["X"])(KEY)
        return len(list(jaxprs.nested(program.eqns)))

    assert equations(1000) < 1.2 * equations(0)
    plain, wide = (
        js.simulate(with_idle_species(count), [0, 1], key=KEY, replicates=3) for count in (0, 1000)
    )
    np.testing.assert_array_equal(wide["X"], plain["X"])
    assert (wide["S417"] == 417).all() and wide.species[0] == "S0"


@pytest.mark.slow
def test_a_new_network_sees_what_its_function_reads_now():
    outside = {"most": 3}
    reactions = [js.Reaction("-> X", propensity=lambda t, x, p: x["X"] < outside["most"])]
    for most in (3, 5):
        outside["most"] = most
        run = js.simulate(js.Network({"X": 0}, reactions), [1000], key=jax.random.key(0))
        assert run["X"].item() == most
