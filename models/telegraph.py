"""A gene that switches on and off, whose nascent transcripts N leave after a fixed time."""

from jaxsim import Network, Reaction

until = 400
model = Network(
    name="telegraph",
    species={"Off": 1, "On": 0, "N": 0},
    params={"on": 0.0282, "off": 0.609, "transcription": 2.11, "tau": 130.0},
    reactions=[
        Reaction("Off -> On", rate="on"),
        Reaction("On -> Off", rate="off"),
        Reaction("On -> On + N", rate="transcription", delay="tau", then="N ->", name="transcribe"),
    ],
)
