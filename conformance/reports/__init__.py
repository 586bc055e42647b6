"""One report model, and every format that is rendered from it."""
