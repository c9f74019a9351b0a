format_version: 1
jaxfit_version: 0.1.0
config:
  solutions: 10
  score: ncc-laplacian
  core_weighted: false
  angle: null
  voxel: 2.8
  rotation_set: uniform
  engine: auto
  rotation: trilinear
  refine: gradient
  candidates: 256
  precision: single
  batch_size: null
  hand: given
  name: scaling
  study: scaling
  size: paper
  counts:
  - 1
  - 2
  - 4
  - 8
  engines:
  - fft
  - lowrank
  rotations:
    fft: 512
    pruned: 1024
    lowrank: 23040
  residues: 300
  resolution: 15
  least_seconds: 0.8
inputs:
  label: a subunit in the synthetic hexamer at 15 Å, on 16 CPU cores
devices:
  platform: cpu
  kind: cpu
  count: 16
  processes: 1
