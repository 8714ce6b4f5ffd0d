"""The scout: a forked copy of a job that tells foreread what its DataLoaders are about to read.

`foreread run` carries these files and loads them under another name, so they import only one another and the
standard library. `loaders`, `epoch`, `workers` and `forks` run in the job, `process` in the scout,
and `shadow` in a worker's shadow. See docs/scout.md.
"""
