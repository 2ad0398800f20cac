"""Loaders bring one stage of an operand, `rows` of M or N by some depth of K, to shared memory."""
