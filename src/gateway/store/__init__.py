"""What the server keeps between runs, in SQLite."""
