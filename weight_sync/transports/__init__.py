"""The ways in which weights travel from the learner to the engines."""
