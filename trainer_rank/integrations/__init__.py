"""Ties to other libraries. Each can be imported without the library that it is for."""
