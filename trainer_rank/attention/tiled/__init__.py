"""Attention in steps, each a slice of queries and a slice of keys. It is the CPU's back end."""
