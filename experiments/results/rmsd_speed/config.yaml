format_version: 1
jaxfit_version: 0.1.0
config:
  solutions: 10
  score: ncc-laplacian
  core_weighted: false
  angle: null
  voxel: null
  rotation_set: uniform
  engine: auto
  rotation: trilinear
  refine: gradient
  candidates: 256
  precision: single
  batch_size: null
  hand: given
  name: rmsd_speed
  study: rmsd_speed
  size: paper
  points:
  - 512
  - 1024
  - 2048
  - 4096
  - 8192
  - 16384
  - 32768
  - 65536
  - 131072
  - 262144
  - 524288
  - 1048576
  pairs:
  - 16
  - 256
  - 4096
  points_per_pair: 512
  least_seconds: 0.05
inputs:
  label: random points in float32, JAX on one NVIDIA H100 80GB HBM3
devices:
  platform: gpu
  kind: NVIDIA H100 80GB HBM3
  count: 1
  processes: 1
