"""A section through a tumour spheroid, which outgrows its oxygen until its core starves.

Oxygen diffuses in from the medium, and living cells take it up by a Michaelis-Menten law. A cell
divides if it has room and oxygen, rests while it is hypoxic, and dies if oxygen runs out. Time is
in hours, oxygen is a share of the medium's, and the numbers are illustrative.
"""

import jax.numpy as jnp
import numpy as np

from jaxsim import lattice as lt

SIDE = 64
x, y = np.indices((SIDE, SIDE))
radius = np.hypot(x - SIDE // 2, y - SIDE // 2)
respiration = "consumption * oxygen / (half_saturation + oxygen)"


def lowest_oxygen(snapshot, p):
    return snapshot.fields["oxygen"].min()


def size(snapshot, p):
    """The radius of a disc with the spheroid's area."""
    return jnp.sqrt((snapshot.grid > 0).sum() / np.pi)


until = 200
model = lt.Model(
    lt.Grid((SIDE, SIDE), neighborhood="moore"),
    name="spheroid",
    initial={"tumor": radius < 3, "hypoxic": 0, "necrotic": 0},
    fields={
        "oxygen": lt.Field(
            diffusion="diffusivity",
            uptake={"tumor": respiration, "hypoxic": respiration},
            boundary="medium",
            initial="medium",
        )
    },
    params={
        "diffusivity": 100.0,
        "consumption": 1.2,
        "half_saturation": 0.05,
        "medium": 1.0,
        "division": 0.06,
        "hypoxia": 0.15,
        "starvation": 0.03,
        "adaptation": 0.5,
        "necrosis": 0.1,
    },
    phases=[
        lt.Phase(
            [
                lt.Divide("tumor", rate="division", blocked="redraw"),
                lt.Change("tumor", "hypoxic", rate="adaptation * (oxygen < hypoxia)", name="rest"),
                lt.Change("hypoxic", "tumor", rate="adaptation * (oxygen > hypoxia)", name="wake"),
                lt.Change(
                    "hypoxic", "necrotic", rate="necrosis * (oxygen < starvation)", name="starve"
                ),
            ],
            schedule="continuous",
        )
    ],
    observe={"radius": size, "lowest_oxygen": lowest_oxygen},
)
