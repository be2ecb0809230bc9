"""The subjects of a table as one batch of solves, which `predict` and `fit` share."""
