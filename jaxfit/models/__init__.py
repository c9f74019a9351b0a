"""What is known of a model: its table of atoms, masses and selections; and a model as a rigid body."""
