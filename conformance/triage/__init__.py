"""From failing cases to one minimal reproducer for each likely cause."""
