"""What users declare: networks, delay equations, lattice models and their formulas."""
