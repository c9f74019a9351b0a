# @package _global_
# Figure S3: speed-up by device and process count. It runs on CPU cores, also where there is a GPU.
counts: [1, 2, 4, 8]  # those beyond the machine's cores are left out
engines: [fft, lowrank]
rotations:
  fft: ${by_size:256,1024}
  pruned: ${by_size:512,2048}
  lowrank: ${by_size:8192,46080}
residues: 300
resolution: 15
least_seconds: 0.8  # a search is repeated until it has filled this time
