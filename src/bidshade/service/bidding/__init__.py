"""Bid pricing, arm assignment, budget leases, and the outbox that writes to the journal."""
