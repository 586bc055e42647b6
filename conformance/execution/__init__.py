"""Runs a case on the target and the references, in a worker process."""
