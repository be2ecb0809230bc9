"""The built-in cases, and the oracles that they are judged by."""
