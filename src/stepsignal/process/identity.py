"""Names for runs."""

import os


def new_run_id() -> str:
    """From the system, because scripts seed every other generator."""
    return os.urandom(8).hex()
