"""The gateway: it serves OpenAI's and Anthropic's APIs to agents, and records every token."""
