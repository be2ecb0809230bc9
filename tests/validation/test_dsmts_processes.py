"""The three processes of DSMTS, from SBML to the verdict, with no outside data."""

import antimony
import jax
import numpy as np
import pandas
import pytest
from scipy.linalg import expm

from jaxsim.validation import validate

TIMES = np.linspace(0, 20, 11)


def birth_death():
    growth = np.exp(-0.05 * TIMES)
    model = "X => 2 X; 0.2*X; X => ; 0.25*X; X = 70"
    return model, 70 * growth, 70 * 0.45 / 0.05 * growth * (1 - growth)


def immigration_death():
    mean = 8 / 0.2 * (1 - np.exp(-0.2 * TIMES))
    return "=> X; 8; X => ; 0.2*X; X = 0", mean, mean


def dimerisation():
    """Its master equation, over the number of dimers, is small enough to solve as it stands."""
    dimers = np.arange(21)
    binding, parting = 0.003 * (40 - 2 * dimers) * (39 - 2 * dimers) / 2, 0.05 * dimers
    rates = np.diag(binding[:-1], 1) + np.diag(parting[1:], -1) - np.diag(binding + parting)
    chances = np.array([expm(rates * time)[0] for time in TIMES])
    mean = chances @ dimers
    model = "2 P => X; 0.003*P*(P - 1)/2; X => 2 P; 0.05*X; P = 40; X = 0"
    return model, mean, chances @ dimers**2 - mean**2


@pytest.mark.parametrize("process", [birth_death, immigration_death, dimerisation])
def test_a_process_passes(process, tmp_path):
    model, mean, variance = process()
    antimony.clearPreviousLoads()
    antimony.loadAntimonyString(model)
    (tmp_path / "case-sbml-l3v2.xml").write_text(antimony.getSBMLString())
    (tmp_path / "case-settings.txt").write_text(
        "start: 0\nduration: 20\nsteps: 10\nvariables: X\namount: X\noutput: X-mean, X-sd\n"
    )
    table = pandas.DataFrame({"time": TIMES, "X-mean": mean, "X-sd": np.sqrt(variance)})
    table.to_csv(tmp_path / "case-results.csv", index=False)
    report = validate(tmp_path, key=jax.random.key(0))
    assert report.passed, str(report)
