"""Descriptions of models: networks, reactions, events and formulas."""
