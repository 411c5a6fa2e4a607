"""Gathering: one step's container, tasks, readings and limits."""
