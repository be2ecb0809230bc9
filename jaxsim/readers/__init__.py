"""Readers of users' files: SBML, Antimony and Python models, and tables of measurements."""
