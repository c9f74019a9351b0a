# @package _global_
# Figure 2: each score's best value by position, in the plane of the ring.
defaults: [/ring]

resolution: 15
scores: [cc, cc-laplacian, ncc, ncc-laplacian]
coarsest_voxel: ${by_size:3,1}
