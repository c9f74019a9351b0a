"""What is known of a map: its envelope, filtered copies and symmetry; and a model as a map."""
