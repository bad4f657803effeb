"""Reads tasks from files and data sets, and renders them as prompts with a chat template."""
