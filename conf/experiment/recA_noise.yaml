# @package _global_
# Figure S5: recA_sweep under white Gaussian noise.
defaults: [recA_sweep]

resolutions: ${by_size:[40,30,20],${steps:50,10,-4}}
snrs: ${by_size:[1,0.01],[10,1,0.1,0.01]}  # var(signal) / var(noise), over the map's box
seed: 0
