# @package _global_
# Section 3.5: parts of GroEL-GroES, each fitted on its own.
defaults: [/chaperonin]

parts: [cis, trans, lid, lid_chain]
chains:  # what is searched for, and the chains that its copies should land on
  cis: {search: A, expect: A-G}
  trans: {search: H, expect: H-N}
  lid: {search: O-U, expect: O-U}
  lid_chain: {search: O, expect: O-U}
scores: ${by_size:[ncc-laplacian],[ncc-laplacian,ncc,cc-laplacian,cc]}
angle: ${by_size:12,5}
voxel: ${by_size:5.6,2.8}
