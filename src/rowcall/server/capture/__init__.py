"""Writes a share of the answered requests to Parquet files."""
