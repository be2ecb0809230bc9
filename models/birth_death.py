"""A population of 10,000 whose members die slightly faster than they divide."""

from jaxsim import Network, Reaction

until = 50
model = Network(
    name="birth_death",
    species={"X": 10_000},
    params={"birth": 0.1, "death": 0.11},
    reactions=[
        Reaction("X -> 2 X", rate="birth"),
        Reaction("X ->", rate="death"),
    ],
)
