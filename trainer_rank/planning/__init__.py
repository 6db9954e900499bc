"""Decides which items go together and how one is split. It needs no torch and no model."""
