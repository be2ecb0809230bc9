"""Evidence that ensembles are right: exact references, scores, and suites with a verdict."""

from jaxsim.validation.comparison import compare
from jaxsim.validation.conservation import conservation_laws
from jaxsim.validation.references.exact import Exact, exact
from jaxsim.validation.report import Report
from jaxsim.validation.scores import y_scores, z_scores
from jaxsim.validation.suite import validate

__all__ = [
    "Exact",
    "Report",
    "compare",
    "conservation_laws",
    "exact",
    "validate",
    "y_scores",
    "z_scores",
]
