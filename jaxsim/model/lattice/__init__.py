"""What users declare for agents on a lattice: the grid, the rules and the model."""
