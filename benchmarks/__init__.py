"""Measurements of the product. Run them from the checkout, as in `python -m benchmarks.speed`."""
