"""Population fits: models whose parameters differ among subjects by random effects.

`effects` says which parameters are random, and `parameters` lays out all that is estimated.
`conditional` solves the subjects for given effects. The likelihood is an integral over those, which
`marginal` finds by `sampling` about each subject's most likely effects, its `modes`. `search`
maximises it. The `result` has `diagnostics` and `plots`, and simulates new `trials`.
"""
