"""The case sources of `conformance run`: case files and generators."""
