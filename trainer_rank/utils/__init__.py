"""Small helpers that know nothing about requests, plans or models."""
