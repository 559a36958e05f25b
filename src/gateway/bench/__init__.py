"""A load generator for any OpenAI-compatible server. It needs only the standard library."""
