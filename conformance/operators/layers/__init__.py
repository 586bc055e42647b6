"""Generators of cases that resemble layers of real models. Each registers itself with `layer` or `pattern`."""
