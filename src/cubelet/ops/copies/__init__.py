"""Copies that change the order of elements in memory, or their type."""
