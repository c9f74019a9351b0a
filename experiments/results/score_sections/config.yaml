format_version: 1
jaxfit_version: 0.1.0
config:
  solutions: 10
  score: ncc-laplacian
  core_weighted: false
  angle: 5
  voxel: null
  rotation_set: icosahedral
  engine: auto
  rotation: trilinear
  refine: gradient
  candidates: 256
  precision: single
  batch_size: null
  hand: given
  name: score_sections
  study: score_sections
  size: paper
  structure: synthetic
  chains: null
  subunit: null
  stand_in_residues: 300
  map_voxel: 1
  coarsest_voxel: 1
  resolution: 15
  scores:
  - cc
  - cc-laplacian
  - ncc
  - ncc-laplacian
inputs:
  label: synthetic hexamer (stand-in for PDB 2REC)
  atoms: bf4363b2492d47a7
devices:
  platform: gpu
  kind: NVIDIA H100 80GB HBM3
  count: 1
  processes: 1
