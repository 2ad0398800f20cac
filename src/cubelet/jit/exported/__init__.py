"""Kernels compiled ahead of time. docs/export.md defines the files, which outlive this code."""
