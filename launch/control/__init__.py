"""The parts of the step loop, which run in the controller and handle no tokens."""
