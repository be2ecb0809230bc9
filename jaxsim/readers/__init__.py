"""SBML, Antimony and Python files in; tables, NetCDF and plots out."""
