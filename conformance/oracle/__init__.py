"""The references of a case, and the classification of a target's outputs against them."""
