"""The one orchestrator: execute, compare, shrink, group, rank, report."""
