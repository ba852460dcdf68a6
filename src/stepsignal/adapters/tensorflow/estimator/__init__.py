"""What an Estimator adds to its sessions: its loss, its evaluations and its model_dir."""
