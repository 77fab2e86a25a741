"""Launchers for TPU slices, GKE and Slurm. They run from a checkout: see docs/launch.md."""
