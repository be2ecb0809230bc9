"""The built-in suite rejects planted faults, and passes the right code as often as it claims."""

import re

import faults
import jax
import pytest

from jaxsim.backend import llvm
from jaxsim.dde import jobs
from jaxsim.ensemble import chunks
from jaxsim.validation.case import UnreadableCase
from jaxsim.validation.cases.builtin import builtin_cases
from jaxsim.validation.sampling import SamplingOptions
from jaxsim.validation.suite import find_cases, run_cases

pytestmark = pytest.mark.slow


@pytest.fixture
def patch(monkeypatch):
    """Compiled code must neither hide a fault nor outlive it."""

    def forget():
        for cache in (chunks._compiled, jobs._kernel, jobs._traced_member):
            cache.cache_clear()
        jax.clear_caches()

    forget()
    monkeypatch.setattr(llvm, "kept", lambda key, make: make())
    yield monkeypatch.setattr
    forget()


@pytest.mark.parametrize(
    ("fault", "case", "where"),
    [
        (faults.a_rate_off_by_one_percent, "immigration-death", r"Z = \+.* for X at t = "),
        (faults.a_square_for_a_falling_factorial, "dimerization", r"for [PD] at t = "),
        (faults.recording_after_the_next_event, "dimerization", r"for [PD] at t = "),
        (faults.replicates_that_share_a_key, "distinct-replicates", r"1e\+04 .* copied paths"),
        (faults.a_proposal_kept_after_a_completion, "delayed-birth", r"= \+.* for X at t = "),
        (faults.a_completion_applied_twice, "delayed-conversion", r"for B at .* broken at t = 2.5"),
        (faults.a_delay_rounded_to_the_grid, "delayed-birth", r"for (X|pending.birth) at t = "),
        (faults.a_history_read_one_step_late, "mackey-glass", r"tolerance, for y at t = "),
        (faults.simultaneous_in_place_of_shuffle, "ring-shuffle", r"= -.* for hops at t = "),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_planted_fault_is_rejected_and_placed(patch, fault, case, where):
    fault(patch)
    # The other cases are not run, but still take their share of the false-alarm rate.
    others = UnreadableCase("others", "", sum(each.tests for each in builtin_cases()))
    options = SamplingOptions(jax.random.key(0), 10_000, "single", None)
    outcome = run_cases([*find_cases(None, None, case), others], options)._outcomes[0]
    assert outcome.status == "rejected" and re.search(where, outcome.finding()), outcome.line(0)
