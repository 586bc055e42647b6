"""The case sources of `conformance model`: a model's end-to-end runs, and its nodes."""
