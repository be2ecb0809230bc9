"""The Mackey-Glass equation, for blood cells whose production answers to their past number.

It oscillates at the default delay, and is chaotic at `tau` = 17.
"""

from jaxsim import DDE


def rhs(t, y, past, p):
    earlier = past(p["tau"])["y"]
    return {"y": p["beta"] * earlier / (1 + earlier ** p["n"]) - p["gamma"] * y["y"]}


until = 500
model = DDE(
    rhs,
    name="mackey_glass",
    history={"y": "before"},
    params={"beta": 0.2, "gamma": 0.1, "n": 10.0, "tau": 14.0, "before": 0.5},
)
