"""Evidence that ensembles are right: scores against exact moments, and suites with a verdict."""

from jaxsim.validation.report import Report
from jaxsim.validation.scores import y_scores, z_scores
from jaxsim.validation.suite import validate

__all__ = ["Report", "validate", "y_scores", "z_scores"]
