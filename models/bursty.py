"""Transcription in bursts of geometric size, whose transcripts N leave after a fixed time.

Each size is a reaction, so sizes end at `LARGEST`. That reaction also delivers the transcripts
of all larger bursts, which keeps the mean exact for any `size`. The variance is low by 0.0002%
as the model stands, and a `size` at which it would be low by 1% is refused. With `burst=`, as in
`bursting_gene`, sizes have no end.
"""

from jaxsim import Network, Reaction

LARGEST = 60


def burst(count: int) -> Reaction:
    at_least = f"frequency * (size / (1 + size))^{count}"
    share = "1 / (1 + size)" if count < LARGEST else f"(1 + size / {count})"
    return Reaction(
        f"-> {count} N",
        rate=f"{at_least} * {share}",
        delay="tau",
        then=f"{count} N ->",
        name=f"burst_{count}",
    )


until = 400
model = Network(
    name="bursty",
    species={"N": 0},
    params={"frequency": 0.0282, "size": 3.46, "tau": 130.0},
    reactions=[burst(count) for count in range(1, LARGEST + 1)],
    limits={
        f"size <= {0.15 * LARGEST:g}": f"its bursts are cut off at {LARGEST}, and the variance "
        'would be too low. Write the reaction with burst="geometric(size)", as bursting_gene does'
    },
)
