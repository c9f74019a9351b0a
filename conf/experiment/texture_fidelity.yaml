# @package _global_
# Figure 1, right, and section 2.3: what texture hardware gains, and what its 8-bit weights cost.
defaults: [/ring]

sizes: ${by_size:[16,32,64],[32,64,128,256]}  # voxels along each side of the rotated cube
repeats: 5
resolution: 15  # Å, of the whole search
engine: pruned
coarsest_voxel: ${by_size:5,3}
angle: ${by_size:20,5}
