"""Algorithms choose the parts for a problem, or say why they cannot take it."""
