"""Derivatives. `rules` has each operation's. `forward` and `passes/gradients` apply those."""
