"""`cubelet bench conv`."""
