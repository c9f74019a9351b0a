# @package _global_
# GroEL-GroES and its map.
structure: null  # a file or an accession; null is PDB 1GRU or, failing that, `synthetic`
map: null  # a file or an accession; null is EMD-1046 for 1GRU, and otherwise the simulated map below
resolution: 23.5
simulated: {box: 128, voxel: 2.8, noise: 0.02, seed: 0}  # noise is a standard deviation over the peak density
stand_in_residues: 500
rotation_set: icosahedral
