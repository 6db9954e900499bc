"""The state that one chunk hands on to later ones, and the places where it can wait."""
