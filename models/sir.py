"""An epidemic among 10,000 people: susceptible, infected and recovered."""

from jaxsim import Network, Reaction

until = 500
model = Network(
    name="sir",
    species={"S": 9990, "I": 10, "R": 0},
    params={"infection": 1e-5, "recovery": 0.02},
    reactions=[
        Reaction("S + I -> 2 I", rate="infection"),
        Reaction("I -> R", rate="recovery"),
    ],
)
