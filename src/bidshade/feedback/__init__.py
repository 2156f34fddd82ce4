"""Per-exchange notice feedback: the delay distribution and outage detection."""
