"""The leader's work: applying the journal to the ledger, budgets, feedback health and models."""
