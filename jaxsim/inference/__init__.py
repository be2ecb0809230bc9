"""Derivatives and likelihoods of stochastic models, and fits by those, built on `simulate`."""
