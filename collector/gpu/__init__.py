"""GPUs: one reader a node, and each step's use of what it sees."""
