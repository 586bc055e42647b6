"""Makes valid cases for each operator."""
