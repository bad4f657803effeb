"""A run's processes: start them, watch them, and replace those that are lost."""
