format_version: 1
jaxfit_version: 0.1.0
config:
  solutions: 10
  score: ncc-laplacian
  core_weighted: false
  angle: 15
  voxel: null
  rotation_set: icosahedral
  engine: auto
  rotation: trilinear
  refine: gradient
  candidates: 256
  precision: single
  batch_size: null
  hand: given
  name: recA_sweep
  study: recA_sweep
  size: default
  structure: null
  chains: null
  subunit: null
  stand_in_residues: 300
  map_voxel: 1
  coarsest_voxel: 5
  resolutions:
  - 50
  - 40
  - 30
  - 20
  - 10
  scores:
  - cc
  - cc-laplacian
  - ncc
  - ncc-laplacian
  broken_rmsd: 10
inputs:
  label: synthetic hexamer (stand-in for PDB 2REC)
  atoms: bf4363b2492d47a7
devices:
  platform: cpu
  kind: cpu
  count: 2
  processes: 1
