"""A protein P that is made in bursts of geometric size, as from short-lived transcripts.

Its stationary distribution is negative binomial, with the mean `frequency * size / decay` and a
variance 1 + `size` times that.
"""

from jaxsim import Network, Reaction

until = 60
model = Network(
    name="bursting_gene",
    species={"P": 0},
    params={"frequency": 0.4, "size": 20.0, "decay": 0.1},
    reactions=[
        Reaction("-> P", rate="frequency", burst="geometric(size)", name="translate"),
        Reaction("P ->", rate="decay"),
    ],
)
