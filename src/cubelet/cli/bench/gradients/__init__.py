"""`cubelet bench gradients`."""
