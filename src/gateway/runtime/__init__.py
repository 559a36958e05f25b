"""The decoder, the sampler, and the runner that joins them."""
