"""A problem's SBML model, and what its symbols mean."""

import dataclasses
import functools
import math
from collections.abc import Collection
from pathlib import Path

from jaxsim.model import expression as ex
from jaxsim.model.events import Event
from jaxsim.model.expression import Expression
from jaxsim.model.network import Network, replace
from jaxsim.model.parsing import parse
from jaxsim.readers.files import model_file
from jaxsim.readers.sbml.document import MAX_FILE_BYTES, parse_document
from jaxsim.readers.sbml.quantities import Quantities
from jaxsim.readers.sbml.translation import translate


class SbmlModel:
    """A network, which holds amounts, where PEtab's tables mean what SBML's formulas do.

    Attributes:
        volumes: The compartment of each species that stands for a concentration.
        triggers: By the parameter that remembers its truth, the trigger of each event, once
            `remember_triggers` has been called.
    """

    def __init__(self, path: Path, given: Collection[str]) -> None:
        """The tables give values to the names `given`, so the file need not."""
        with model_file(path, MAX_FILE_BYTES) as content:
            document = parse_document(content, path)
            model = document.getModel()
            for parameter in model.getListOfParameters():
                if parameter.getId() in given and not parameter.isSetValue():
                    parameter.setValue(math.nan if model.getRule(parameter.getId()) else 1)
            name = model.getId() or path.stem
            self.network: Network = translate(
                model, name=name, discrete_mass_action=False, to_molecules=False
            )
            self._quantities = quantities = Quantities(model, to_molecules=False)
            dividing = {each: quantities.compartment_dividing(each) for each in quantities.species}
        self.volumes = {species: volume for species, volume in dividing.items() if volume}
        self.triggers: dict[str, Expression] = {}

    @property
    def names(self) -> Collection[str]:
        return self.network._definition.start.keys()

    @functools.cached_property
    def has_memory(self) -> bool:
        """Whether its future depends on more than its present state."""
        definition = self.network._definition
        formulas = [*definition.rules.values(), *definition.rate_rules.values()]
        formulas += [each.law for each in definition.channels]
        formulas += [x for each in definition.triggers for x in each.formulas]
        waits = definition.delayed or any(each.delay for each in definition.triggers)
        return bool(waits) or any("delay" in each.operators for each in formulas)

    def remember_triggers(self) -> None:
        """Let a period start with each trigger's earlier truth, so that a condition can fire it."""
        events, params = [], dict(self.network.params)
        for number, event in enumerate(self.network.events):
            was_true = self._quantities.new_name(f"event_{number}_was_true")
            trigger = self.triggers[was_true] = parse(event.trigger, self.names, "a trigger")
            params[was_true] = float(not event.fires_at_start)
            is_new = ex.apply("and", trigger, ex.apply("not", ex.name(was_true)))
            events += [
                dataclasses.replace(event, trigger=is_new, fires_at_start=True),
                Event(ex.apply("not", trigger), {was_true: 0}, fires_at_start=True),
            ]
        if events:
            self.network = replace(self.network, events=events, params=params)
