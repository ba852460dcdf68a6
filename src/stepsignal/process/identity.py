"""Makes the ids of runs."""

import os


def new_run_id() -> str:
    """Return a random id. It comes from the system, because scripts seed every other generator."""
    return os.urandom(8).hex()
