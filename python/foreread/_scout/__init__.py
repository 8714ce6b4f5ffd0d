"""The scout: a forked copy of a job that tells foreread which files its DataLoaders are about to open.

`foreread run` carries these files and loads them under another name, so they import only one another and the
standard library. `loaders` and `epoch` run in the job, and `process` in the scout. See docs/scout.md.
"""
