"""Manifests and settings."""
