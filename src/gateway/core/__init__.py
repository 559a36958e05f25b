"""The types that every other package speaks. Imports nothing of ours."""
