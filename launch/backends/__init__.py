"""What each value of `backend` checks and starts."""
