# @package _global_
defaults: [/ring]
resolutions: ${by_size:[10,20],${steps:4,50,1}}  # at size=default, and at size=paper
