"""Predict, evaluate and compare over files and tables.

`scoring`, `judging` and `top_k` take batches from anywhere, and know nothing of files or progress.
`prediction`, `evaluation` and `comparison` open the data, and drive them.
"""
