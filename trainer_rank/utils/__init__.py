"""Small helpers that know nothing about plans or models."""
