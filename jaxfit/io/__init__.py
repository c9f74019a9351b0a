"""Reading and writing files. Axis order and units are converted here and nowhere else."""
