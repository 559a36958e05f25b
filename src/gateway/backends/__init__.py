"""Checkpoint files to a Runner."""
