format_version: 1
jaxfit_version: 0.1.0
config:
  solutions: 10
  score: ncc-laplacian
  core_weighted: false
  angle: 12
  voxel: 7.5
  rotation_set: icosahedral
  engine: auto
  rotation: trilinear
  refine: gradient
  candidates: 256
  precision: single
  batch_size: null
  hand: given
  name: throughput
  study: throughput
  size: default
  structure: 1gru.pdb.gz
  map: null
  resolution: 23.5
  simulated:
    box: 128
    voxel: 2.8
    noise: 0.02
    seed: 0
  stand_in_residues: 500
  search: A
  expect: A-G
  engines:
  - fft
  - pruned
  - lowrank
  seconds: 0.5
  sizes:
  - 32
  - 48
  - 64
  precisions:
  - single
  - double
  scores:
  - cc
  - cc-laplacian
  - ncc-laplacian
  coarse_angle: 24
inputs:
  label: PDB 1GRU in a simulated map (stand-in for EMD-1046)
  atoms: 329ae9f122720972
  hardware: 2 × cpu
devices:
  platform: cpu
  kind: cpu
  count: 2
  processes: 1
