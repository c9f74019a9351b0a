# @package _global_
# Not in the paper: how well `pick` finds particles in a simulated tomogram, against noise and angular step.
structure: null  # a file or an accession; null or `synthetic` is a generated chain
residues: 1500  # of the generated chain, and of a ring that is mixed in as a decoy
copies: ${by_size:20,300}  # of each
box: ${by_size:[84,84,60],[360,360,120]}  # voxels along x, y and z
voxel_size: 10  # Å
noises: ${by_size:[0.2,0.4,0.6,0.8],[0.1,0.2,0.3,0.4,0.5,0.6,0.7,0.8,0.9]}  # in units of protein's density
angles: ${by_size:[40,25,15],[40,30,25,20,15,10,7]}  # degrees between rotations
seed: 0  # of the tomogram
