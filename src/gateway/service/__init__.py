"""A model's name to its engine and adapter; the engines' processes."""
