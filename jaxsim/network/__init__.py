"""A network compiled to laws, stoichiometry, events and doses, for any engine."""
