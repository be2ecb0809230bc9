import jax
import numpy as np
import pytest

import jaxsim as js

TEXT = """
species G = 1, M = 0, A = 20, B = 0, E = 2, $Source = 3, Level = 0.5
k = 1
transcribe: G => G + M; k * G
flip: A -> B; k * A - 2 * k * B
convert: A -> B; k * A * E
supply: $Source => $Source + M; k * Source
leak: Level => Level + M; Level
M => ; k * M
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "model.ant"
    path.write_text(TEXT)
    return js.load(path)


def updates(model):
    return {each.label: (each.change, each.completion) for each in model._definition.delayed}


@pytest.mark.parametrize(
    ("reaction", "hold", "initiation", "completion"),
    [
        ("transcribe", True, {"G": -1}, {"G": 1, "M": 1}),
        ("transcribe", False, {}, {"M": 1}),
        ("flip", None, {"A": -1}, {"B": 1}),
        ("flip_reverse", None, {"B": -1}, {"A": 1}),
        ("convert", None, {"A": -1}, {"B": 1}),
        ("supply", None, {}, {"M": 1}),
        ("supply", False, {}, {"M": 1}),
        ("leak", None, {}, {"M": 1}),
    ],
)
def test_only_the_named_channel_is_delayed(model, reaction, hold, initiation, completion):
    assert updates(model.with_delay(reaction, 2, hold=hold)) == {reaction: (initiation, completion)}
    assert not updates(model)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("transcribe", 2), {}, "'G' on both sides. Pass hold=True"),
        (("transcribe", 2), {"hold": "yes"}, "True or False"),
        (("convert", 2), {"hold": True}, "nothing to hold. Modifiers"),
        (("supply", 2), {"hold": True}, "boundary species"),
        (("leak", 2), {"hold": True}, "not counts"),
        (("convert", 2), {"hold": False}, "'A' is used up"),
        (("transcrib", 2), {}, "did you mean 'transcribe'"),
        (("convert_reverse", 2), {}, "one direction only"),
        (("M->", 2), {}, "is called '_J0'"),
        ((0, 2), {}, "by its name"),
        (("flip", -1), {}, "negative"),
        (("flip", float("nan")), {}, "NaN"),
        (("flip", None), {}, "a number or a formula"),
        (("flip", [1, 2]), {}, "a number or a formula"),
        (("flip", "tau"), {}, "params={'tau'"),
        (("flip", "delay(A, 1)"), {}, "length of time alone"),
        (("flip", "k"), {"params": {"k": 2}}, "already has 'k'"),
        (("flip", "tau"), {"params": ["tau"]}, "must map"),
    ],
)
def test_a_delay_that_cannot_be_attached_is_refused(model, arguments, options, message):
    with pytest.raises(js.ModelError, match=message):
        model.with_delay(*arguments, **options)


def test_a_new_delay_replaces_the_old_and_keeps_what_completes(model):
    held = model.with_delay("transcribe", 2, hold=True)
    assert updates(held.with_delay("transcribe", 3)) == updates(held)
    telegraph = js.load("telegraph")
    shorter = telegraph.with_delay("transcribe", "tau / 2")
    assert updates(shorter) == updates(telegraph)
    assert shorter.reactions[2].delay == "tau / 2"
    with pytest.raises(js.ModelError, match="its own completion"):
        telegraph.with_delay("transcribe", 1, hold=False)


@pytest.mark.slow
def test_a_declared_delay_can_be_swept():
    model = js.Network({"A": 5, "B": 0}, [js.Reaction("A -> B", rate=1e6)])
    model = model.with_delay("A -> B", "2 * tau", params={"tau": 1})
    run = js.simulate(model, [1, 3, 5], key=jax.random.key(0), params={"tau": [0, 1, 2]})
    np.testing.assert_array_equal(run["B"], [[5, 5, 5], [0, 5, 5], [0, 0, 5]])
    np.testing.assert_array_equal(run.pending("A -> B"), 5 - run["B"])
