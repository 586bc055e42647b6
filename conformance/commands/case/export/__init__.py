"""Exports cases to formats that do not depend on this package."""
