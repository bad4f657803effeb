"""One module for each section of the config, with its keys and its own rules."""
