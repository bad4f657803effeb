"""Records, tasks, rewards, actors and engines."""
