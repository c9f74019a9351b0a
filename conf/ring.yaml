# @package _global_
# The ring of the RecA studies, its simulated maps, and the search's grid.
structure: null  # a file or an accession; null is PDB 2REC or, failing that, `synthetic`
chains: null  # the ring's subunits, as [A,B,C] or A-F; null is every chain
subunit: null  # the chain to search for; null is the first
stand_in_residues: 300
map_voxel: 1  # Å
coarsest_voxel: ${by_size:5,2}  # Å; unless voxel= is set, the search's is this or a third of the resolution
rotation_set: icosahedral
angle: ${by_size:15,5}
