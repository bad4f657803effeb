"""Servers that speak SGLang's HTTP protocol, and the one client for them."""
