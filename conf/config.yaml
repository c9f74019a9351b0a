# Keys that every experiment has. `settings` adds the fields of jaxfit.settings.Settings, with their defaults.
# In an experiment's file, ${by_size:A,B} is A at size=default and B at size=paper.
defaults:
  - settings
  - _self_
  - experiment: recA_sweep
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

name: ${hydra:runtime.choices.experiment}
study: ${name}  # a module of jaxfit.studies, in any case, or any module on Python's path
size: default
output: null  # outputs/NAME/OVERRIDES
overwrite: false  # discard what the folder holds
only: null  # measure just these points, as 5 or 1-40; runs may share a folder in this way
redraw: false  # only draw the figure and the summary from the folder's CSV

# Several processes as one job; null detects Slurm and Open MPI.
coordinator: null
processes: null
process_id: null

# jaxfit.run chooses and writes the output folder itself.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${output_root:}
    subdir: .
  job:
    chdir: false
