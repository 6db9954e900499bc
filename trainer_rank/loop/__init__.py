"""The life of one call: read the requests, admit a micro-batch, run it, and learn from it."""
