"""A small model that predicts outcomes from text, for task selection and `offbeat improve`."""
