"""Local refinement: ways to move a model, terms of an objective, and optimisers."""
