"""One lineage of a cell that divides, and leaves each molecule to either daughter by chance.

M is an mRNA that takes a random time to transcribe, and P its protein. Cycles last `cycle` minutes
on average, with a tenth of that as their spread, and each cell starts at a random point of one.
Transcripts that are under way at a division stay with the daughter that is followed.
"""

from jaxsim import Event, Network, Reaction

until = 300
division = Event(
    "time >= next",
    {"M": "binomial(M, 0.5)", "P": "binomial(P, 0.5)", "next": "next + gamma(100, cycle / 100)"},
    name="division",
)
model = Network(
    name="dividing_cell",
    species={"M": 0, "P": 0},
    params={"alpha": 1.0, "beta": 0.5, "mu": 0.1, "cycle": 40.0, "next": "uniform(0, cycle)"},
    reactions=[
        Reaction("-> M", rate="alpha", delay="gamma(4, 0.5)", name="transcribe"),
        Reaction("M -> M + P", rate="beta"),
        Reaction("M ->", rate="mu"),
    ],
    events=[division],
)
