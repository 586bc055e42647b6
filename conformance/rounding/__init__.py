"""Exact results, with bounds on the rounding error of a correct kernel."""

from conformance.rounding.approx import Approx

__all__ = ["Approx"]
