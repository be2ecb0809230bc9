"""Turns and agents as tables."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxsim.lattice.grid import site_count
from jaxsim.lattice.program import Program
from jaxsim.lattice.rules import label
from jaxsim.lattice.turn import Outcome
from jaxsim.lattice.world import World

if TYPE_CHECKING:
    import pandas

MOST_ROWS = 1_000_000
_COLUMNS = (
    "phase",
    "repeat",
    "agent",
    "other",
    "site",
    "rule",
    "u",
    "threshold",
    "u_direction",
    "target",
    "outcome",
)


def _positions(program: Program, sites: np.ndarray) -> list[Any]:
    count = site_count(program.grid)
    inside = zip(
        *(a.tolist() for a in np.unravel_index(sites.clip(0, count - 1), program.grid.shape)),
        strict=True,
    )
    beyond = {-1: None, count: "wall", count + 1: "edge"}
    return [
        beyond.get(site, position) for site, position in zip(sites.tolist(), inside, strict=True)
    ]


def turns_table(program: Program, step: int, logs: Mapping[int, Any]) -> "pandas.DataFrame":
    import pandas

    parts = [dict.fromkeys(_COLUMNS, np.zeros(0, np.int32))]
    for phase, own in sorted(jax.device_get(logs).items()):
        for log in own:
            repeat, turn = np.nonzero(log["outcome"] >= 0)
            columns = {name: column[repeat, turn] for name, column in log.items()}
            parts.append(columns | {"phase": 0 * repeat + phase, "repeat": repeat})
    found = {name: np.concatenate([part[name] for part in parts]) for name in _COLUMNS}
    order = np.lexsort((found["repeat"], found["phase"]))
    table: dict[str, Any] = {"step": np.full(len(order), step)} | {
        k: v[order] for k, v in found.items()
    }
    table["rule"] = np.array([*map(label, program.rules), ""], object)[table["rule"]]
    table["outcome"] = np.array([each.name.lower() for each in Outcome], object)[table["outcome"]]
    return pandas.DataFrame(
        table | {name: _positions(program, table[name]) for name in ("site", "target")}
    )


def agents_table(program: Program, world: World) -> "pandas.DataFrame":
    import pandas

    own = {name: np.asarray(table)[: int(world.size)] for name, table in world.tables.items()}
    columns = {
        "kind": np.array(program.kinds, object)[own["kind"] - 1],
        "parent": own["parent"],
        "position": _positions(program, own["site"]),
    }
    return pandas.DataFrame(
        columns | {name: own[name] for name in program.attributes},
        pandas.Index(own["id"], name="id"),
    )
