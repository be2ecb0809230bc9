"""Exact references for a user's own network, computed on the host with no random numbers."""
