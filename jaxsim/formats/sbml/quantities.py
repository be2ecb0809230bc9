"""What each SBML symbol starts at, and what it means in terms of amounts."""

from collections.abc import Mapping
from typing import Any

from jaxsim.formats.sbml import units
from jaxsim.formats.sbml.checks import check_identifiers, has_math, references
from jaxsim.formats.sbml.formulas import Formulas
from jaxsim.model.errors import ModelError, describe_unknown
from jaxsim.model.expression import ONE, Expression, apply, name, number, substitute


class Quantities:
    """The symbols of one model.

    `initial`, `rules`, `rates` and `laws` hold formulas as the file has them, where a species may
    stand for a concentration. `in_amounts` and `stored` turn them into a `Network`'s formulas.
    """

    def __init__(self, model: Any, to_molecules: bool) -> None:
        self._taken = check_identifiers(model)
        self._symbols = self._taken - {
            each.getId() for each in model.getListOfFunctionDefinitions()
        }
        self._formulas = Formulas(model)
        self.to_molecules = to_molecules
        self.names_read: set[str] = set()
        self.species = {each.getId(): each for each in model.getListOfSpecies()}
        self.clamped = {
            identifier
            for identifier, each in self.species.items()
            if each.getBoundaryCondition() or each.getConstant()
        }
        self.molecules = {
            identifier: units.species_unit(model, each) if to_molecules else 1.0
            for identifier, each in self.species.items()
        }
        self.rules: dict[str, Expression] = {}
        self.rates: dict[str, Expression] = {}
        for rule in filter(has_math, model.getListOfRules()):
            formula = self.read(rule, f"the rule for {rule.getVariable()!r}")
            (self.rates if rule.isRate() else self.rules)[rule.getVariable()] = formula
        self.initial = _attribute_values(model) | {
            each.getSymbol(): self.read(each, f"the initial assignment to {each.getSymbol()!r}")
            for each in model.getListOfInitialAssignments()
            if has_math(each)
        }
        self.parameters = [
            each.getId() for each in (*model.getListOfParameters(), *model.getListOfCompartments())
        ]
        self.laws = {each.getId(): self._law(each) for each in model.getListOfReactions()}
        # What the file's symbol is multiplied by to give the amount that a network holds.
        self._scales = {
            identifier: self._scale(each, model.getCompartment(each.getCompartment()))
            for identifier, each in self.species.items()
        }
        self._meanings = {key: name(key) / scale for key, scale in self._scales.items()}

    def read(
        self, element: Any, where: str, local: Mapping[str, Expression] | None = None
    ) -> Expression:
        """An element's math, with the names in `local` replaced."""
        formula = self._formulas.read(element, where)
        for identifier in sorted(formula.names - self._symbols - set(local or ())):
            raise ModelError(f"{where}: {describe_unknown('name', identifier, self._symbols)}")
        formula = substitute(formula, local) if local else formula
        self.names_read |= formula.names
        return formula

    def new_name(self, wanted: str) -> str:
        while wanted in self._taken:
            wanted += "_"
        self._taken.add(wanted)
        return wanted

    def has_value(self, identifier: str) -> bool:
        if identifier in self.initial or identifier in self.rules or identifier in self.laws:
            return True
        species = self.species.get(identifier)
        return species is not None and (
            species.isSetInitialAmount() or species.isSetInitialConcentration()
        )

    def compartment_dividing(self, identifier: str) -> str | None:
        """The compartment of a species that stands for a concentration."""
        return next(iter(self._scales.get(identifier, ONE).names), None)

    def in_amounts(self, formula: Expression, where: str) -> Expression:
        """The same value, with each species standing for its amount."""
        return self._complete(substitute(formula, self._meanings), where)

    def stored(self, target: str, formula: Expression, where: str) -> Expression:
        """What the network holds for `target` when the file sets it to `formula`."""
        scale = self._complete(self._scales.get(target, ONE), where)
        return self.in_amounts(formula, where) * scale

    def start(self, identifier: str) -> Expression:
        where = f"the initial value of {identifier!r}"
        if identifier in self.initial:
            return self.rounded(
                identifier, self.stored(identifier, self.initial[identifier], where)
            )
        species = self.species[identifier]
        if species.isSetInitialAmount():
            amount = number(species.getInitialAmount())
        else:
            amount = number(species.getInitialConcentration()) * name(species.getCompartment())
        amount = self._complete(amount, where) * number(self.molecules[identifier])
        return self.rounded(identifier, amount)

    def rounded(self, target: str, amount: Expression) -> Expression:
        """Whole molecules after a conversion, except for a species that is a set level or rate."""
        if self.molecules.get(target, 1) == 1 or target in self.clamped or target in self.rates:
            return amount
        return apply("floor", amount + number(0.5))

    def _complete(self, formula: Expression, where: str) -> Expression:
        for identifier in sorted(formula.names):
            if not self.has_value(identifier):
                lack = "initial amount" if identifier in self.species else "value or size"
                raise ModelError(f"{where} needs {identifier!r}, which has no {lack}")
        return formula

    def _scale(self, species: Any, compartment: Any) -> Expression:
        molecules = number(self.molecules[species.getId()])
        is_point = compartment.getSpatialDimensionsAsDouble() == 0 and (
            compartment.getLevel() == 2 or not self.has_value(compartment.getId())
        )
        if species.getHasOnlySubstanceUnits() or is_point:
            return molecules
        return molecules * name(compartment.getId())

    def _law(self, reaction: Any) -> Expression:
        """Read a kinetic law, and make its local parameters global under new names."""
        identifier, law = reaction.getId(), reaction.getKineticLaw()
        if not has_math(law):
            raise ModelError(f"reaction {identifier!r} has no kinetic law")
        local: dict[str, Expression] = {}
        listed = law.getListOfLocalParameters() if law.getLevel() > 2 else law.getListOfParameters()
        for parameter in listed:
            if parameter.getId() in local:
                raise ModelError(f"reaction {identifier!r} declares {parameter.getId()!r} twice")
            renamed = self.new_name(f"{identifier}_{parameter.getId()}")
            local[parameter.getId()] = name(renamed)
            self.parameters.append(renamed)
            if parameter.isSetValue():
                self.initial[renamed] = number(parameter.getValue())
        return self.read(law, f"the law of reaction {identifier!r}", local)


def _attribute_values(model: Any) -> dict[str, Expression]:
    values = {
        each.getId(): each.getSize() for each in model.getListOfCompartments() if each.isSetSize()
    }
    values |= {
        each.getId(): each.getValue() for each in model.getListOfParameters() if each.isSetValue()
    }
    values |= {
        each.getId(): each.getStoichiometry()
        for reaction in model.getListOfReactions()
        for each in references(reaction)
        if each.getLevel() > 2 and each.isSetId() and each.isSetStoichiometry()
    }
    return {identifier: number(value) for identifier, value in values.items()}
