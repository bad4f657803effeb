"""Everything that produces episodes: tasks, engines, agents, rewards, sandboxes and the actor."""
