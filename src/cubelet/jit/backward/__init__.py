"""`kernel.backward`. `plans` chooses how a launch is done, and `running` does that."""
