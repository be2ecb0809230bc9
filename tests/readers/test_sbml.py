"""What SBML constructs become, and what is refused."""

import pickle
import warnings
import zipfile

import antimony
import jax
import libsbml
import numpy as np
import pytest
from statistical import assert_moments

import jaxsim as js
from jaxsim.model.evaluation import evaluate
from jaxsim.model.values import resolve
from jaxsim.readers import sbml

CELL = '<compartment id="cell" size="2" constant="true"/>'
FLAGS = 'hasOnlySubstanceUnits="false" boundaryCondition="false" constant="false"'
X = f'<species id="X" compartment="cell" initialConcentration="50" {FLAGS}/>'
K = '<parameter id="k" value="0.1" constant="false"/>'
USES_X = '<speciesReference species="X" stoichiometry="1" constant="true"/>'


def math(text):
    return libsbml.writeMathMLToString(libsbml.parseL3Formula(text)).partition("?>")[2]


def element(tag, attributes, formula):
    return f"<{tag} {attributes}>{math(formula)}</{tag}>"


def decay(law="k*X", reactant=USES_X, local="", fast="false"):
    local = local and f"<listOfLocalParameters>{local}</listOfLocalParameters>"
    return (
        f'<reaction id="decay" reversible="false" fast="{fast}">'
        f"<listOfReactants>{reactant}</listOfReactants>"
        f"<kineticLaw>{math(law)}{local}</kineticLaw></reaction>"
    )


def event(extra="", flag="true", **assign):
    listed = "".join(element("eventAssignment", f'variable="{k}"', v) for k, v in assign.items())
    return (
        f'<event id="dose" useValuesFromTriggerTime="{flag}">'
        + element("trigger", f'initialValue="{flag}" persistent="{flag}"', "time >= 1")
        + f"{extra}<listOfEventAssignments>{listed}</listOfEventAssignments></event>"
    )


def function(name, body):
    return element("functionDefinition", f'id="{name}"', f"lambda(x, {body})")


def rule(variable, formula):
    return element("assignmentRule", f'variable="{variable}"', formula)


def unit(name, kind, scale=0):
    return (
        f'<unitDefinition id="{name}"><listOfUnits><unit kind="{kind}" exponent="1" '
        f'scale="{scale}" multiplier="1"/></listOfUnits></unitDefinition>'
    )


def package(name, required):
    uri = f"http://www.sbml.org/sbml/level3/version1/{name}/version1"
    return f'xmlns:{name}="{uri}" {name}:required="{required}"'


def document(root="", model="", **lists):
    """Decay of X, with any of its lists replaced."""
    lists = {"Compartments": CELL, "Species": X, "Parameters": K, "Reactions": decay()} | lists
    body = "".join(f"<listOf{key}>{text}</listOf{key}>" for key, text in lists.items() if text)
    return (
        '<?xml version="1.0" encoding="UTF-8"?>\n'
        f'<sbml xmlns="http://www.sbml.org/sbml/level3/version1/core" level="3" version="1" {root}>'
        f'<model id="m" {model}>{body}</model></sbml>'
    )


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8", **options):
        path = tmp_path / "model.xml"
        path.write_text(text, encoding=encoding)
        return js.load(path, **options)

    return load


def start(network, **overrides):
    """Every value at time 0, and each reaction's propensity under its name."""
    definition = network._definition
    overrides = {key: np.asarray(v, float) for key, v in overrides.items()}
    values = resolve(definition.start, overrides, 0.0).by_name
    return values | {each.label: evaluate(each.law, values, 0.0) for each in definition.channels}


def test_a_concentration_becomes_an_amount_that_follows_the_volume(load):
    network = load(document())
    assert (start(network)["X"], start(network)["decay"]) == (100, 5)
    assert (start(network, cell=4)["X"], start(network, cell=4)["decay"]) == (200, 5)
    assert network.compartments == {"X": "cell"}
    assert start(pickle.loads(pickle.dumps(network))) == start(network)


def test_an_initial_assignment_follows_its_parameters(load):
    network = load(document(InitialAssignments=element("initialAssignment", 'symbol="X"', "30*k")))
    assert start(network, k=2)["X"] == 120


def test_a_local_parameter_hides_a_global_and_gets_a_free_name(load):
    taken = K.replace('"k"', '"decay_k"')
    local = '<localParameter id="k" value="3"/>'
    network = load(document(Parameters=K + taken, Reactions=decay(local=local)))
    assert network.params == {"k": 0.1, "decay_k": 0.1, "decay_k_": 3, "cell": 2}
    assert start(network)["decay"] == 150


def test_functions_call_functions(load):
    functions = function("f", "g(x + 1)*x") + function("g", "2*x")
    assert (
        start(load(document(FunctionDefinitions=functions, Reactions=decay("f(X)"))))["decay"]
        == 5100
    )


def test_a_rule_may_set_a_species_and_read_a_reaction(load):
    other = X.replace('"X"', '"Y"')
    assert start(load(document(Species=X + other, Rules=rule("Y", "decay + 1"))))["Y"] == 12


@pytest.mark.parametrize(
    ("level", "kind"), [("50", "species"), ("0.3", "params"), ("1e12", "params")]
)
def test_a_boundary_species_is_left_alone(load, level, kind):
    held = X.replace('boundaryCondition="false"', 'boundaryCondition="true"').replace("50", level)
    network = load(document(Species=held))
    assert "X" in getattr(network, kind)
    assert network.compartments == {"X": "cell"}
    assert network._definition.channels[0].change == {}
    assert start(network)["decay"] == pytest.approx(0.1 * float(level))


def test_values_may_be_missing_where_nothing_reads_them(load):
    point = '<compartment id="cell" spatialDimensions="0" constant="true"/>'
    network = load(
        document(
            Compartments=point,
            Species=X.replace("Concentration", "Amount"),
            Parameters=K + '<parameter id="unused" constant="true"/>',
        )
    )
    assert start(network) == {"X": 50, "k": 0.1, "decay": 5}


def test_a_conversion_factor_scales_the_change_and_cannot_be_overridden(load):
    factor = '<parameter id="three" value="3" constant="true"/>'
    network = load(document(model='conversionFactor="three"', Parameters=K + factor))
    assert network._definition.channels[0].change == {"X": -3}
    assert "three" not in network.params
    assert start(network)["three"] == 3


def test_an_assigned_constant_stoichiometry(load):
    network = load(
        document(
            Reactions=decay("n*X", USES_X.replace("species=", 'id="n" species=')),
            InitialAssignments=element("initialAssignment", 'symbol="n"', "25*k"),
        )
    )
    assert network._definition.channels[0].change == {"X": -2.5}
    assert start(network)["decay"] == 125


@pytest.mark.parametrize("flag", [True, False])
def test_event_flags(load, flag):
    (found,) = load(document(Events=event(flag=str(flag).lower(), X="1"))).events
    assert (found.fires_at_start, found.persistent, found.values_from_trigger) == (
        not flag,
        flag,
        flag,
    )


def test_an_event_sets_a_concentration_in_the_volume_before_it(load):
    network = load(document(Events=event(cell="10", X="7")))
    assert evaluate(network.events[0].assign["X"], start(network), 1.0) == 14


@pytest.mark.parametrize(
    ("declared", "concentration"),
    [
        ("", "0.5e-21"),
        ('substanceUnits="u"', "0.5e-18"),
        ('substanceUnits="u" extentUnits="u"', "0.5e-18"),
    ],
)
def test_conversion_to_molecules(load, declared, concentration):
    text = document(
        model=declared,
        UnitDefinitions=unit("u", "mole", -3),
        Species=X.replace("50", concentration),
        Events=event(X=f"2*{concentration}"),
    )
    network = load(text, to_molecules=True)
    assert start(network)["X"] == 602
    assert start(network)["decay"] == pytest.approx(0.1 * 602 / 2)
    assert network._definition.channels[0].change == {"X": -1}
    assert evaluate(network.events[0].assign["X"], start(network), 1.0) == 1204


def test_items_need_no_conversion(load):
    text = document(model='substanceUnits="item"')
    assert start(load(text, to_molecules=True)) == start(load(text))


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ('substanceUnits="gram"', "'gram'"),
        ('substanceUnits="item" extentUnits="mole"', "same substance unit"),
    ],
)
def test_units_that_cannot_be_converted(load, declared, message):
    with pytest.raises(js.ModelError, match=message):
        load(document(model=declared), to_molecules=True)


DOUBLING = function("f0", "x + x") + "".join(
    function(f"f{n + 1}", f"f{n}(f{n}(x))") for n in range(30)
)
REFUSED = {
    "algebraic rule": document(Rules=element("algebraicRule", "", "k - 1")),
    "a rule and a reaction": document(Rules=element("rateRule", 'variable="X"', "1")),
    "a rate rule, an event or a draw": document(
        Reactions=decay(reactant=USES_X.replace("species=", 'id="n" species=')),
        Rules=element("rateRule", 'variable="n"', "1"),
    ),
    "fast reaction": document(Reactions=decay(fast="true")),
    "constraint": document(Constraints=element("constraint", "", "X > 0")),
    "package 'qual'": document(package("qual", "true")).replace(
        "</model>",
        '<qual:listOfTransitions><qual:transition qual:id="t"/></qual:listOfTransitions></model>',
    ),
    "package 'fbc'": document(package("fbc", "false")).replace(
        'id="decay"', 'id="decay" fbc:upperFluxBound="k"'
    ),
    "Level 1": '<sbml xmlns="http://www.sbml.org/sbml/level1" level="1" version="2"/>',
    "variable stoichiometry": document(
        Reactions=decay(reactant=USES_X.replace("species=", 'id="n" species=')),
        Rules=rule("n", "k"),
        Events=event(k="2"),
    ),
    "'k' is used twice": document(Parameters=K + K),
    "rule or initial assignment 'k'": document(Rules=rule("k", "1") + rule("k", "2")),
    "both a rule and a reaction": document(Rules=rule("X", "1")),
    "circular": document(Rules=rule("k", "decay")),
    "unknown name 'kk'; did you mean 'k'": document(Reactions=decay("kk*X")),
    "unknown species 'Z'": document(Reactions=decay(reactant=USES_X.replace('"X"', '"Z"'))),
    "unknown compartment": document(Species=X.replace("cell", "cel")),
    "'k', which has no value": document(Parameters=K.replace('value="0.1"', "")),
    "no kinetic law": document(Reactions='<reaction id="r" reversible="false" fast="false"/>'),
    "recursive": document(FunctionDefinitions=function("f", "f(x)"), Reactions=decay("f(X)")),
    "not an argument": document(FunctionDefinitions=function("f", "k"), Reactions=decay("f(X)")),
    "takes 1 arg": document(FunctionDefinitions=function("f", "x"), Reactions=decay("f(X, k)")),
    "written out": document(FunctionDefinitions=DOUBLING, Reactions=decay("f30(X)")),
    "nested 200": document().replace(
        "<ci> k </ci>", "<apply><abs/>" * 50_000 + "</apply>" * 50_000
    ),
    "10,000 operands": document().replace("<ci> k </ci>", "<ci> k </ci>" * 50_000),
    "line 2.*value": document(Parameters=K.replace("0.1", "0,1")),
    "'0,1' is not a number": document().replace("<ci> k </ci>", "<cn> 0,1 </cn>"),
    "type 'integer'": document().replace("<ci> k </ci>", '<cn type="integer">1.5</cn>'),
    "base 10": document().replace("<ci> k </ci>", '<cn type="integer" base="16">10</cn>'),
    "<degree> must come": document().replace(
        "<ci> k </ci>", "<apply><root/><cn>8</cn><degree><cn>3</cn></degree></apply>"
    ),
    "file is empty": "\n",
    "model is empty": document(Compartments="", Species="", Parameters="", Reactions=""),
    "not well-formed": document()[:-30],
    "root element is <html>": "<html></html>",
    "entity": '<!DOCTYPE sbml [<!ENTITY a "b">]><sbml/>',
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_name_the_file_and_the_cause(load, message):
    with pytest.raises(js.ModelError, match=f"model.xml: .*{message}"):
        load(REFUSED[message])


ASSUMED = {
    "a stoichiometry of 1 for 'X'": (
        document(Reactions=decay(reactant=USES_X.replace('stoichiometry="1"', ""))),
        100,
    ),
    "a size of 1 for 'cell'": (document(Compartments=CELL.replace('size="2"', "")), 50),
    "an initial amount of 0 for 'X'": (
        document(Species=X.replace('initialConcentration="50"', "")),
        0,
    ),
}


@pytest.mark.parametrize("message", ASSUMED)
def test_a_missing_value_is_libroadrunner_s_with_a_warning(load, message):
    text, amount = ASSUMED[message]
    with pytest.warns(UserWarning, match=message):
        network = load(text)
    assert start(network)["X"] == amount
    assert network._definition.channels[0].change == {"X": -1}


@pytest.mark.parametrize("name", ["comp", "fbc", "qual", "distrib", "spatial"])
def test_a_package_that_is_declared_and_not_used(load, name):
    assert start(load(document(package(name, "true"))))["decay"] == 5


def test_event_delays_and_priorities(load):
    extra = element("delay", "", "2*k") + element("priority", "", "X")
    (found,) = load(document(Events=event(extra, X="1")))._definition.triggers
    assert (str(found.delay), found.priority.names) == ("2*k", {"X", "cell"})
    (found,) = load(document(Events=event(element("delay", "", "0"), X="1")))._definition.triggers
    assert found.delay is None


def test_a_layout_in_a_level_2_annotation(load):
    layout = (
        '<annotation><listOfLayouts xmlns="http://projects.eml.org/bcb/sbml/level2">'
        '<layout id="a"><dimensions width="1" height="1"/><listOfTextGlyphs><textGlyph/>'
        "</listOfTextGlyphs></layout></listOfLayouts></annotation>"
    )
    network = load(
        '<sbml xmlns="http://www.sbml.org/sbml/level2/version4" level="2" version="4"><model>'
        f'{layout}<listOfParameters><parameter id="k" value="7"/></listOfParameters></model></sbml>'
    )
    assert network.params == {"k": 7}


def test_a_delay_in_bioscrape_s_annotation(load):
    def annotated(kind):
        note = (
            "<annotation><BioscrapeAnnotation><DelayType>"
            f" type={kind} reactants= products=Y,Y delay=k k=3 theta=k"
            "</DelayType></BioscrapeAnnotation></annotation>"
        )
        reaction = decay().replace("<listOfReactants>", note + "<listOfReactants>")
        return document(Species=X + X.replace('"X"', '"Y"'), Reactions=reaction)

    (channel,) = load(annotated("fixed"))._definition.channels
    assert (channel.change, str(channel.delay), channel.completion) == ({"X": -1}, "k", {"Y": 2})
    assert str(load(annotated("gamma"))._definition.channels[0].delay) == "gamma(3, k)"
    with pytest.raises(js.ModelError, match="bioscrape's gaussian delay"):
        load(annotated("gaussian"))


def test_draws_of_the_package_distrib(load):
    """A function draws anew at each call, but an argument that it reads twice is one draw."""
    formulas = {"same": "nothing(normal(0, 1))", "apart": "noisy(0) - noisy(0)"}
    text = document(
        package("distrib", "true"),
        FunctionDefinitions=function("nothing", "x - x") + function("noisy", "normal(x, 1)"),
        Parameters=K + "".join(K.replace('"k"', f'"{name}"') for name in formulas),
        InitialAssignments="".join(
            element("initialAssignment", f'symbol="{name}"', each)
            for name, each in formulas.items()
        ),
    )
    params = js.simulate(load(text), [0], key=jax.random.key(0), replicates=5000).params
    assert not params["same"].any()
    assert_moments(params["apart"], 0, 2)


def test_concentrations_warn_until_they_are_given_a_size(load):
    text = document(model='substanceUnits="mole"')
    with pytest.warns(UserWarning, match="each unit of amount is read as one molecule"):
        js.Stepper(load(text).with_delay("decay", 1))
    with warnings.catch_warnings(action="error"):
        assert js.Stepper(load(text).with_size(10)).propensities["decay"] == pytest.approx(50)
        js.Stepper(load(document(model='substanceUnits="item"')))


def archive(path, models, masters=()):
    entries = "".join(
        f'<content location="./{name}" master="{str(name in masters).lower()}" '
        'format="http://identifiers.org/combine.specifications/sbml"/>'
        for name in models
    )
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("manifest.xml", f"<omexManifest>{entries}</omexManifest>")
        for name, text in models.items():
            file.writestr(name, text)
    return path


def test_a_combine_archive(tmp_path, monkeypatch):
    path, other = tmp_path / "study.omex", document(Reactions=decay("2*k*X"))
    models = {"a.xml": document(), "models/b.xml": other}
    assert start(js.load(archive(path, {"a.xml": document()})))["decay"] == 5
    assert start(js.load(archive(path, models, ["models/b.xml"])))["decay"] == 10
    with pytest.raises(js.ModelError, match="2 SBML models"):
        js.load(archive(path, models))
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(js.ModelError, match="archive cannot be read"):
        js.load(path)
    monkeypatch.setattr(sbml, "MAX_FILE_BYTES", 10_000)
    with pytest.raises(js.ModelError, match="a.xml is larger than the limit"):
        js.load(archive(path, {"a.xml": document() + " " * 10**6}))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("begin parameters\n 1 k 2\nend parameters\n", "BioNetGen.*writeSBML"),
        ("format_version: 1\nproblems:\n- sbml_files:\n  - m.xml\n", "PEtab.*load_petab"),
    ],
)
def test_other_formats_are_named(tmp_path, text, message):
    (tmp_path / "model.txt").write_text(text)
    with pytest.raises(js.ModelError, match=message):
        js.load(tmp_path / "model.txt")


@pytest.mark.parametrize("required", ["true", "false"])
def test_submodels_are_flattened(load, required):
    antimony.clearPreviousLoads()
    antimony.loadAntimonyString(
        "model s\n make: => X; 5\n X = 0\nend\nmodel *m\n A: s()\n species Z = 3; A.X is Z\nend"
    )
    text = antimony.getCompSBMLString("m").replace('required="true"', f'required="{required}"')
    network = load(text)
    assert (start(network)["Z"], start(network)["A__make"]) == (3, 5)
    assert network._definition.channels[0].change == {"Z": 1}


def test_the_file_size_limit(load, monkeypatch):
    monkeypatch.setattr(sbml, "MAX_FILE_BYTES", 100)
    with pytest.raises(js.ModelError, match="larger than the limit"):
        load(document())


def test_a_sum_may_have_as_many_terms_as_the_limit(load):
    terms = "<apply><plus/>" + "<ci> k </ci>" * 10_000 + "</apply>"
    assert start(load(document().replace("<ci> k </ci>", terms)))["decay"] == pytest.approx(50_000)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (document(), "utf-8-sig"),
        (document().replace("UTF-8", "UTF-16"), "utf-16"),
        (document(model='name="µ"').replace("UTF-8", "ISO-8859-1"), "latin-1"),
        (document().partition("\n")[2], "utf-8"),
        (document(package("layout", "false")), "utf-8"),
        (
            document().replace("<listOfCompartments>", "<notes>plain</notes><listOfCompartments>"),
            "utf-8",
        ),
        (document().replace("</model>", "<listOfEvents/></model>"), "utf-8"),
    ],
    ids=["marked", "utf-16", "latin-1", "undeclared", "layout", "bad notes", "empty list"],
)
def test_differences_that_carry_no_mathematics(load, text, encoding):
    assert start(load(text, encoding))["decay"] == 5


def test_the_three_versions_of_each_stochastic_case_agree(shared_data):
    cases = sorted(shared_data.glob("dsmts/0*"))
    assert len(cases) == 39
    for case in cases:
        first, *others = [js.load(path) for path in sorted(case.glob("*.xml"))]
        for other in others:
            assert start(other) == start(first), case
            assert other.reactions == first.reactions, case
            for ours, theirs in zip(other.events, first.events, strict=True):
                assert (ours.trigger, ours.assign) == (theirs.trigger, theirs.assign), case


@pytest.mark.slow
def test_a_large_network(shared_data):
    network = js.load(shared_data / "networks" / "egfr_net.xml")
    assert (len(network.species), len(network.reactions)) == (356, 3749)


@pytest.mark.slow
def test_each_reaction_has_its_own_local_parameter(load):
    birth = decay("k", local='<localParameter id="k" value="10"/>')
    birth = birth.replace("decay", "birth").replace("Reactants", "Products")
    death = decay(local='<localParameter id="k" value="0.1"/>')
    empty = X.replace('initialConcentration="50"', 'initialAmount="0"')
    network = load(
        document(Compartments=CELL.replace("2", "1"), Species=empty, Reactions=birth + death)
    )
    for params, mean in ({}, 100), ({"birth_k": 5}, 50):
        run = js.simulate(network, [150.0], key=jax.random.key(0), replicates=1000, params=params)
        assert abs(run.mean("X")[0] - mean) < 4 * np.sqrt(mean / 1000)


def test_an_amount_written_with_rounding_error(load):
    species = X.replace('initialConcentration="50"', 'initialAmount="24.999999999999996"')
    assert (
        js.simulate(load(document(Species=species)), [0.0], key=jax.random.key(0))["X"][0, 0] == 25
    )


def test_the_defaults_of_level_2(load):
    network = load(
        '<sbml xmlns="http://www.sbml.org/sbml/level2" level="2" version="1"><model>'
        '<listOfCompartments><compartment id="cell" size="1"/></listOfCompartments>'
        '<listOfSpecies><species id="X" compartment="cell" initialAmount="5"/></listOfSpecies>'
        '<listOfReactions><reaction id="make"><listOfProducts><speciesReference species="X">'
        + element("stoichiometryMath", "", "1 + 1")
        + f"</speciesReference></listOfProducts><kineticLaw>{math('k - 3*X')}"
        '<listOfParameters><parameter id="k" value="7"/></listOfParameters></kineticLaw>'
        "</reaction></listOfReactions><listOfEvents><event>"
        + element("trigger", "", "X > 1")
        + "<listOfEventAssignments>"
        + element("eventAssignment", 'variable="X"', "0")
        + "</listOfEventAssignments></event></listOfEvents></model></sbml>"
    )
    assert start(network) == {"X": 5, "cell": 1, "make_k": 7, "make": 7, "make_reverse": 15}
    assert [each.change for each in network._definition.channels] == [{"X": 2}, {"X": -2}]
    (found,) = network.events
    assert (found.fires_at_start, found.persistent, found.values_from_trigger) == (
        False,
        True,
        True,
    )
