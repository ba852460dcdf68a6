"""The ``stepsignal`` command. It reads run files in pieces, so a long run needs no more memory."""
