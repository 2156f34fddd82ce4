"""Budget pacing and spend estimation. Unless stated otherwise, money is in ticks of CPM and time is in seconds.

Win notices arrive late or never, so a period's spend is the sum of three parts:

- confirmed: the cost of reported wins, and billing reports;
- estimated: the expected cost of wins whose notices are still in flight (estimator.py);
- assumed, which users see as "presumed": the cost of wins whose notices seem to have been dropped
  (missing_notices.py, step_change.py).

Terms used throughout the package:

- open bid: a bid with neither a win nor a loss notice;
- bucket: sums over one campaign's bids on one exchange in an interval of time (buckets.py);
- mature bucket: one whose last bid is older than the exchange's notice timeout, so that no more wins are expected;
- cost ratio: cost divided by the sum of bid prices, which at first price is the price-weighted win rate;
- bid level: the sum of bid prices divided by the sum of values;
- step: an abrupt fall in an exchange's win rate.

gate.py is the entry point for an auction, and account.py for a bid or a notice.
"""
