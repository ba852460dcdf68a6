"""The ``stepsignal`` command. It reads a piece at a time, so memory does not grow with a run."""
