"""Subprocess supervision."""
