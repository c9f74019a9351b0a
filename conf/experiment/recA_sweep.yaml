# @package _global_
# Figure 3: the RMSD of the best copies against resolution, for each score.
defaults: [/ring]

resolutions: ${by_size:[50,40,30,20,10],${steps:50,4,-1}}  # Å; the cheapest first
scores: [cc, cc-laplacian, ncc, ncc-laplacian]
broken_rmsd: 10  # Å
