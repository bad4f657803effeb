"""Weight transports, and the staleness ledger."""
