"""An OpenAI-compatible server for your own fine-tunes."""
