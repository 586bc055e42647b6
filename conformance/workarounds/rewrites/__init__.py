"""Equivalent rewrites of single nodes. The first line of a docstring is printed as the description."""
