"""Other simulators, set up for a mass-action network.

Each function gives one runner for each setting worth trying. A runner takes a number of replicates
and returns the final counts of each, so that the benchmark can show that the work is the same.
"""

import math

import numpy as np

from jaxsim.model.reaction import sides


def mass_action(model) -> list[tuple[float, dict[str, int], dict[str, int]]]:
    reactions = []
    for reaction in model.reactions:
        reactants, products = (
            {name: int(count) for name, count in side.items()} for side in sides(reaction.equation)
        )
        # rebop and GillesPy2 count the ordered choices of like molecules.
        orderings = math.prod(map(math.factorial, reactants.values()))
        reactions.append((model.params[reaction.rate] / orderings, reactants, products))
    return reactions


def _listed(side: dict[str, int]) -> list[str]:
    return [name for name, count in side.items() for _ in range(count)]


def rebop_runners(model, times):
    import rebop

    system = rebop.Gillespie()
    for rate, reactants, products in mass_action(model):
        system.add_reaction(rate, _listed(reactants), _listed(products))
    initial, generator = dict(model.species), np.random.default_rng(0)

    def runner(sparse):
        def once():
            paths = system.run(initial, times[-1], len(times) - 1, rng=generator, sparse=sparse)
            return [paths.variables[name].values[-1] for name in initial]

        return lambda replicates: [once() for _ in range(replicates)]

    return [runner(sparse=False), runner(sparse=True)]


def stochastic_roadrunner(sbml: str):
    import roadrunner

    simulator = roadrunner.RoadRunner(sbml)
    simulator.setIntegrator("gillespie")
    simulator.integrator.variable_step_size = False
    simulator.integrator.seed = 1
    return simulator


def roadrunner_runners(model, times):
    import antimony

    lines = [f"species {name} = {count}" for name, count in model.species.items()]
    for rate, reactants, products in mass_action(model):
        terms = [
            f"({name} - {less})" if less else name
            for name, n in reactants.items()
            for less in range(n)
        ]
        equation = f"{' + '.join(_listed(reactants))} => {' + '.join(_listed(products))}"
        lines.append(f"{equation}; {' * '.join([repr(rate), *terms])}")
    if antimony.loadAntimonyString("\n".join(lines)) < 0:
        raise ValueError(antimony.getLastError())
    simulator = stochastic_roadrunner(antimony.getSBMLString(antimony.getMainModuleName()))
    simulator.timeCourseSelections = list(model.species)

    def once():
        simulator.reset()
        return np.array(simulator.simulate(0, times[-1], len(times))[-1])

    return [lambda replicates: [once() for _ in range(replicates)]]


def gillespy2_model(model, times):
    import gillespy2

    system = gillespy2.Model(name=model.name)
    for name, count in model.species.items():
        system.add_species(gillespy2.Species(name=name, initial_value=count, mode="discrete"))
    for index, (rate, reactants, products) in enumerate(mass_action(model)):
        constant = gillespy2.Parameter(name=f"k{index}", expression=rate)
        system.add_parameter(constant)
        system.add_reaction(
            gillespy2.Reaction(f"r{index}", reactants=reactants, products=products, rate=constant)
        )
    system.timespan(times)
    return system


def gillespy2_runners(model, times):
    import gillespy2

    solver = gillespy2.SSACSolver(model=gillespy2_model(model, times))

    def run(replicates):
        results = solver.run(number_of_trajectories=replicates, seed=1)
        return [[paths[name][-1] for name in model.species] for paths in results]

    return [run]


# By the name of the module to import.
PEERS = {
    "rebop": ("rebop", rebop_runners),
    "roadrunner": ("libRoadRunner", roadrunner_runners),
    "gillespy2": ("GillesPy2, C++", gillespy2_runners),
}
