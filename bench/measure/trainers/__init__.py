"""The jobs of `bench/libraries`. Each is run as `python -m NAME DATASET WORK`, and knows nothing of foreread.

A job prints `epoch N` as each epoch begins, and `done` after the last. One that has a seed then prints
`digest HEX` of its batches. It may also print `records N` that it read from large files, or its own
`utilisation SHARE`.
"""
