# @package _global_
# Kabsch superposition and RMSD beside NumPy: one pair of growing size, then batches of pairs.
points: ${by_size:[512,16384,1048576],[512,1024,2048,4096,8192,16384,32768,65536,131072,262144,524288,1048576]}
pairs: ${by_size:[16,1024],[16,256,4096]}
points_per_pair: 512
least_seconds: 0.05  # each timing is the median of as many calls as fill this time, and of three at least
