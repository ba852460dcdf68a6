"""Training in a session: the recorders behind the hook, and the controls."""
