"""Which tokens run in the next step, and in which pages they live. No torch."""
