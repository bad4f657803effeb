"""The blocks that a method is made of: advantage, ratio, surrogate, correction."""
