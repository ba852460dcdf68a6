"""What a `Tracker` adds to the core: loops, safe points, resumes, signals, ranks and rollbacks.

Each file is one layer, or serves one. assembly.py lists them from the lowest to the highest.
"""
