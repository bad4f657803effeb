"""The parts that the step loop is made of. They handle ids and counts, never tokens."""
