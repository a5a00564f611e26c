"""Sockets and served models."""
