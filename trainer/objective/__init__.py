"""The building blocks of an RL method, as pure functions. docs/method-blocks.md has the maths."""
