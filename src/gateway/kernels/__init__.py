"""The few fused operations that the decoder is written in."""
