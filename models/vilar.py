"""The genetic oscillator of Vilar, Kueh, Barkai and Leibler (PNAS, 2002).

An activator A drives its own gene and that of a repressor R, which binds it into a complex C.
Da and Dr are the free genes, Dpa and Dpr the genes with A bound, and Ma and Mr their mRNA.
Time is in hours.
"""

from jaxsim import Network, Reaction

until = 200
model = Network(
    name="vilar",
    species={"Da": 1, "Dr": 1, "Dpa": 0, "Dpr": 0, "Ma": 0, "Mr": 0, "A": 0, "R": 0, "C": 0},
    params={
        "gamma_a": 1.0,
        "gamma_r": 1.0,
        "gamma_c": 2.0,
        "theta_a": 50.0,
        "theta_r": 100.0,
        "alpha_a": 50.0,
        "alpha_r": 0.01,
        "alpha_pa": 500.0,
        "alpha_pr": 50.0,
        "beta_a": 50.0,
        "beta_r": 5.0,
        "delta_ma": 10.0,
        "delta_mr": 0.5,
        "delta_a": 1.0,
        "delta_r": 0.2,
    },
    reactions=[
        Reaction("Da + A -> Dpa", rate="gamma_a"),
        Reaction("Dr + A -> Dpr", rate="gamma_r"),
        Reaction("Dpa -> Da + A", rate="theta_a"),
        Reaction("Dpr -> Dr + A", rate="theta_r"),
        Reaction("Da -> Da + Ma", rate="alpha_a"),
        Reaction("Dr -> Dr + Mr", rate="alpha_r"),
        Reaction("Dpa -> Dpa + Ma", rate="alpha_pa"),
        Reaction("Dpr -> Dpr + Mr", rate="alpha_pr"),
        Reaction("Ma -> Ma + A", rate="beta_a"),
        Reaction("Mr -> Mr + R", rate="beta_r"),
        Reaction("A + R -> C", rate="gamma_c"),
        Reaction("C -> R", rate="delta_a"),
        Reaction("Ma ->", rate="delta_ma"),
        Reaction("Mr ->", rate="delta_mr"),
        Reaction("A ->", rate="delta_a"),
        Reaction("R ->", rate="delta_r"),
    ],
)
