"""A module for each framework, whose ``make(device)`` returns a `Rig`."""
