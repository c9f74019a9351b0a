format_version: 1
jaxfit_version: 0.1.0
config:
  solutions: 10
  score: ncc-laplacian
  core_weighted: false
  angle: 20
  voxel: null
  rotation_set: icosahedral
  engine: pruned
  rotation: trilinear
  refine: gradient
  candidates: 256
  precision: single
  batch_size: null
  hand: given
  name: texture_fidelity
  study: texture_fidelity
  size: default
  structure: null
  chains: null
  subunit: null
  stand_in_residues: 300
  map_voxel: 1
  coarsest_voxel: 5
  sizes:
  - 16
  - 32
  - 64
  repeats: 5
  resolution: 15
inputs:
  label: synthetic hexamer (stand-in for PDB 2REC)
  atoms: bf4363b2492d47a7
  hardware: 2 × cpu
  methods: cpu texture-model
devices:
  platform: cpu
  kind: cpu
  count: 2
  processes: 1
