"""A protein that pairs into a dimer and comes apart again."""

from jaxsim import Network, Reaction

until = 50
model = Network(
    name="dimerization",
    species={"P": 100, "P2": 0},
    params={"binding": 0.001, "unbinding": 0.01},
    reactions=[
        Reaction("2 P -> P2", rate="binding"),
        Reaction("P2 -> 2 P", rate="unbinding"),
    ],
)
