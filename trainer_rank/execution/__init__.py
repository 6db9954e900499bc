"""Runs the children of a plan, and replays them in backward."""
