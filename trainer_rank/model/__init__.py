"""The user's model: what it is made of, and how to call it without changing it."""
