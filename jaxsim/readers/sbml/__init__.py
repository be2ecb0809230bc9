"""SBML Levels 2 and 3, read into a `Network`."""

from pathlib import Path

from jaxsim.model.network import Network
from jaxsim.readers.files import model_file
from jaxsim.readers.sbml.document import MAX_FILE_BYTES, is_archive, parse_document, sbml_in
from jaxsim.readers.sbml.translation import translate


def read_sbml(
    path: Path, *, discrete_mass_action: bool = False, to_molecules: bool = False
) -> Network:
    """Read SBML or a COMBINE archive. `to_molecules` converts substance units to molecules."""
    with model_file(path, MAX_FILE_BYTES) as content:
        if is_archive(content):
            document = parse_document(sbml_in(content, MAX_FILE_BYTES))
        else:
            document = parse_document(content, path)
        model = document.getModel()
        return translate(
            model,
            name=model.getId() or path.stem,
            discrete_mass_action=discrete_mass_action,
            to_molecules=to_molecules,
        )
