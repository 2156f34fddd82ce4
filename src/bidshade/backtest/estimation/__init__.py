"""Estimation of the outcomes of bids that the log did not make."""
