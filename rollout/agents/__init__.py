"""The built-in agents, and the processes in which an actor runs any agent or environment."""
