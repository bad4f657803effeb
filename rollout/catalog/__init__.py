"""Catalogs of tools, skills and facts, which are shown to the model as they become relevant."""
