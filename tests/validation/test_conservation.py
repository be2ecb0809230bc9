import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxsim as js
from jaxsim.validation import conservation_laws, validate

R = js.Reaction


@pytest.mark.parametrize(
    ("reactions", "events", "laws"),
    [
        ([R("2 A + B -> C", rate=1)], [], [{"A": 1, "C": 2}, {"B": 1, "C": 1}]),
        ([R("2 A + B -> C", rate=1)], [js.Event("time > 1", {"B": 9})], [{"A": 1, "C": 2}]),
    ],
)
def test_laws_are_sums_of_the_first_species(reactions, events, laws):
    model = js.Network({"A": 4, "B": 2, "C": 0}, reactions, events=events)
    assert conservation_laws(model) == laws


def test_pending_completions_count_and_cancelling_is_allowed_for():
    convert = R("A -> B", rate=1, delay=2, name="convert")
    model = js.Network({"A": 5, "B": 0}, [convert])
    assert conservation_laws(model) == [{"A": 1, "B": 1, "pending.convert": 1}]
    lost = js.Network({"A": 5, "B": 0}, [convert, R("->", rate=1, cancels="convert")])
    assert conservation_laws(lost) == []
    back = js.Network({"A": 5, "B": 0}, [convert, R("-> A", rate=1, cancels="convert")])
    assert conservation_laws(back) == conservation_laws(model)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.lists(st.integers(-3, 3), min_size=5, max_size=5), min_size=1, max_size=6))
def test_the_laws_are_a_basis_of_the_null_space(rows):
    def side(row, sign):
        return {
            name: sign * gain for name, gain in zip("ABCDE", row, strict=True) if sign * gain > 0
        }

    reactions = [R((side(row, -1), side(row, 1)), rate=1) for row in rows]
    laws = conservation_laws(js.Network(dict.fromkeys("ABCDE", 1), reactions))
    weights = np.array([[law.get(name, 0) for name in "ABCDE"] for law in laws]).reshape(-1, 5)
    assert not (weights @ np.transpose(rows)).any()
    assert len(laws) == 5 - np.linalg.matrix_rank(rows)
    assert not laws or np.linalg.matrix_rank(weights) == len(laws)


@pytest.mark.slow
def test_laws_are_checked_where_there_is_no_exact_reference():
    reactions = [R("2 A -> B", propensity="min(A, 5)", delay=1, name="pair")]
    model = js.Network({"A": 2**31 - 2, "B": 2**30}, reactions)
    options = {"key": jax.random.key(0), "replicates": 50}
    with pytest.raises(js.ModelError, match="is delayed.*conservation_only=True"):
        validate(model, [1, 3], **options)
    report = validate(model, [1, 3], **options, conservation_only=True)
    assert report.passed and "1 conservation law holds" in str(report)
    assert set(report.to_dataframe()["quantity"]) == {"A + 2 B + 2 pending.pair = 4294967294"}
    with pytest.raises(js.ModelError, match="no conservation laws"):
        validate(js.load("hes1"), [1], **options, conservation_only=True)
