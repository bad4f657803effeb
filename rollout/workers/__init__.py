"""Child processes that run the user's rewards and agents, so that these can be killed."""
