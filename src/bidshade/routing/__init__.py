"""Exchange selection as a multi-armed bandit, in which each exchange is an arm."""
