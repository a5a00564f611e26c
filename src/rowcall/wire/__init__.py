"""Bytes to tensors and back. Nothing here does I/O."""
