"""The two ways to launch a step: `run`, which starts the tasks, and `Gather`, for a launcher that starts its own."""
