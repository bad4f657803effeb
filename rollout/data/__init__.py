"""Tasks: where they come from, and how they become prompts."""
