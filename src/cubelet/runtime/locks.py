"""Locks that a forked child never finds held."""

from __future__ import annotations

import os
import threading


def fork_safe_lock() -> threading.RLock:
    """A fork waits for it. It lasts as long as the process, so make one for each module at most."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock
