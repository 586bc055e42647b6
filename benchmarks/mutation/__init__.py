"""The mutation benchmark: the share of executor mutants that a default run detects. See docs/mutation.md."""
