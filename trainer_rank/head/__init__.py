"""The vocabulary head, a chunk at a time. Nothing vocabulary-wide is saved for backward."""
