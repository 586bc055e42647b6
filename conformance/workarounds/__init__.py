"""The logic of `conformance fix`: finds and verifies workarounds for a model that fails on a target."""
