"""`conformance case`: commands for the authors of case files."""
