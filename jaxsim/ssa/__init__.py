"""Exact stochastic simulation of reaction networks."""
