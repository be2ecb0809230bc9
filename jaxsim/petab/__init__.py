"""Estimation problems in PEtab (Schmiester et al. 2021, PLoS Comput. Biol. 17, e1008646)."""
