# @package _global_
# Figure S3: speed-up by device and process count. It runs on CPU cores, also where there is a GPU.
counts: [1, 2, 4, 8]  # those beyond the machine's cores are left out
engines: [fft, lowrank]
rotations:
  fft: ${by_size:256,512}
  pruned: ${by_size:512,1024}
  lowrank: ${by_size:8192,92160}
residues: 300
resolution: 15
voxel: ${by_size:null,2.8}  # the paper times a dense search; null is the coarse grid of an everyday fit
least_seconds: 0.8  # a search is repeated until it has filled this time
