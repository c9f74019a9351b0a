"""Ask the side chains which protein a backbone is. docs/sequences.md has the method and its figures."""
