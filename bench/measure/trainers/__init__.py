"""The jobs of `bench/libraries`. Each is run as `python -m NAME DATASET WORK`, and knows nothing of foreread.

A job prints `epoch N` as each epoch begins, and `done` after the last.
"""
