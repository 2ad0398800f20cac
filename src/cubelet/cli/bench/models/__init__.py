"""`cubelet bench models`: whole networks, beside eager and compiled PyTorch."""
