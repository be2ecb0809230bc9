"""Hes1, which oscillates because it represses its own transcription after a delay.

M is the mRNA and P the protein. Time is in minutes.
"""

from jaxsim import Network, Reaction

until = 600
model = Network(
    name="hes1",
    species={"M": 0, "P": 0},
    params={"alpha": 20.0, "tau": 18.5, "beta": 1.0, "mu": 0.03},
    reactions=[
        Reaction("-> M", propensity="alpha / (1 + (P / 100)^4)", delay="tau", name="transcribe"),
        Reaction("M -> M + P", rate="beta"),
        Reaction("M ->", rate="mu"),
        Reaction("P ->", rate="mu"),
    ],
)
