"""The plugins that Slurm loads, in C, and their build."""
