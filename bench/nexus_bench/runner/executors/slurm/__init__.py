"""The Slurm executor: job arrays of workers that take runs from a queue in the output directory.

One Slurm job per run would wait in Slurm's queue and import torch for every run, which takes longer
than most runs do. So each array task is a worker, which runs all that need an allocation like its.
"""
