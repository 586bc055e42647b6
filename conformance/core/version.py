"""The version of the package. The build backend reads it here."""

__version__ = "0.10.0"
