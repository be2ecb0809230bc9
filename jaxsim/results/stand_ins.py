"""What takes the place of the model in a loaded result: its names, with nothing that can run."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from jaxsim.model import expression as ex
from jaxsim.model.dde import DDE
from jaxsim.model.definition import Channel, Definition
from jaxsim.model.lattice.grid import Grid
from jaxsim.model.lattice.model import Model
from jaxsim.model.network import Network

Kind = TypeVar("Kind")


class Recorded:
    origin: Mapping[str, Any]  # the file's attributes on the model and on what ran it


class _Definition(Definition, Recorded): ...


class _Lattice(Model, Recorded): ...


class _Equations(DDE, Recorded): ...


def only(kind: type[Kind], **known: Any) -> Kind:
    """An instance of a dataclass with these attributes, and None for the rest."""
    found = object.__new__(kind)
    fields = [field.name for field in dataclasses.fields(kind)]  # type: ignore[arg-type]
    vars(found).update(dict.fromkeys(fields) | known)
    return found


def definition_for(described: Mapping[str, Any], origin: Mapping[str, Any]) -> Definition:
    parameters = described["parameters"]
    assigned = {name for event in described["events"] for name in event["assign"]}
    channels = [
        only(Channel, label=each["name"], delay=each.get("delay"))
        for each in described["reactions"]
    ]
    return only(
        _Definition,
        origin=origin,
        name=described["name"],
        species=tuple(described["species"]),
        parameters=tuple(parameters),
        variables=tuple(name for name in parameters if name in assigned),
        start=described["species"] | parameters | described["rules"],
        # No result has this name, so a rule is read from its saved values or not at all.
        rules=dict.fromkeys(described["rules"], ex.name("")),
        channels=tuple(channels),
        compartments=described["compartments"],
    )


def lattice_for(described: Mapping[str, Any], origin: Mapping[str, Any]) -> Model:
    grid = dict(described["grid"])
    return only(
        _Lattice,
        origin=origin,
        grid=Grid(tuple(grid.pop("shape")), **grid),
        params=described["parameters"],
        **{key: described[key] for key in ("name", "initial", "state", "fields")},
    )


def solved_for(described: Mapping[str, Any], origin: Mapping[str, Any]) -> Network | DDE:
    if "reactions" not in described:
        return only(_Equations, origin=origin, name=described["name"], params={})
    definition = definition_for(described, origin)
    return only(
        Network, name=definition.name, compartments=definition.compartments, _definition=definition
    )
