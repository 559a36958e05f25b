"""One module per dialect: payloads to core types and back. No I/O."""
