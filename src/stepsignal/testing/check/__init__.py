"""``python -m stepsignal.testing.check``: is stepsignal right on this machine's device?"""
