"""Lets a resumed loop draw the data and the random numbers that it would have drawn."""
