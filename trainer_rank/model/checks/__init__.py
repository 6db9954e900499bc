"""The checks that tell, by running a model, which plans are right for it."""
