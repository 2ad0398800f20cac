"""`cubelet bench sweep`."""
