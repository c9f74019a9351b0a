format_version: 1
jaxfit_version: 0.1.0
config:
  solutions: 10
  score: ncc-laplacian
  core_weighted: false
  angle: 5
  voxel: 2.8
  rotation_set: icosahedral
  engine: auto
  rotation: trilinear
  refine: gradient
  candidates: 256
  precision: single
  batch_size: null
  hand: given
  name: groel
  study: groel
  size: paper
  structure: 1gru.pdb.gz
  map: null
  resolution: 23.5
  simulated:
    box: 128
    voxel: 2.8
    noise: 0.02
    seed: 0
  stand_in_residues: 500
  parts:
  - cis
  - trans
  - lid
  - lid_chain
  chains:
    cis:
      search: A
      expect: A-G
    trans:
      search: H
      expect: H-N
    lid:
      search: O-U
      expect: O-U
    lid_chain:
      search: O
      expect: O-U
  scores:
  - ncc-laplacian
  - ncc
  - cc-laplacian
  - cc
inputs:
  label: PDB 1GRU in a simulated map (stand-in for EMD-1046)
  atoms: 329ae9f122720972
devices:
  platform: gpu
  kind: NVIDIA H100 80GB HBM3
  count: 1
  processes: 1
