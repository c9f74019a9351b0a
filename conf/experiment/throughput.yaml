# @package _global_
# Figure 1, left, Figure S2 and Tables 1-2: the time to search for one GroEL subunit.
defaults: [/chaperonin]

search: A
expect: A-G
engines: [fft, pruned, lowrank]
seconds: 0.5  # fft and pruned stop after about this long, and their time for all rotations is extrapolated
angle: ${by_size:12,5}

# The figures: the map's box cut into size³ voxels.
sizes: ${by_size:[32,48,64],[64,128,256]}
precisions: [single, double]

# The tables: `coarse_angle` with refinement, and `angle` without.
scores: [cc, cc-laplacian, ncc-laplacian]
coarse_angle: 24
voxel: ${by_size:7.5,2.8}
