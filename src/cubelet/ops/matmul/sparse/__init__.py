"""2:4 sparsity: weights that keep two of each four elements along K."""
