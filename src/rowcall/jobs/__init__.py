"""Predict, evaluate and compare over files and tables.

`job.Job` has the four steps that they share, and `prediction`, `evaluation` and `comparison` each fill them
in. `local.run_locally` runs a job in this process, and `rowcall.spark` runs the same job on a cluster.
"""
