"""Scans.

Where rows are too few to keep a device busy, they are cut into *parts*. A reduction finds the total
of each part, a scan of those follows, and then each part starts from the totals
before it. Where cubes may wait for each other, `lookback` does all that in one pass.
"""
