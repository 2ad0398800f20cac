"""What a kernel means: one black-box suite that every device must pass."""
