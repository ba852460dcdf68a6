"""This process: its signals, its exit and its rank."""
