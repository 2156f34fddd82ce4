import pytest
from server_process import ServerProcess

# Each bid is half its value, or the floor, so that tests can predict the price.
CONFIG = """
policy = "fixed-ratio:ratio=0.5"
holdout = 0
public_url = "https://notices.example/"

[rates]
JPY = 150
GBP = 0.8

[exchanges.default]
timeout = 600

[exchanges.first]
auction = "first-price"

[exchanges.billed]
billing = true

[exchanges.micros]
price_unit = "micros"

[exchanges.google]
google = true
encryption_key = "ZWVlZWVlZWVlZWVlZWVlZWVlZWVlZWVlZWVlZWVlZWU="
integrity_key = "aWlpaWlpaWlpaWlpaWlpaWlpaWlpaWlpaWlpaWlpaWk"

[budgets.capped]
amount = 1000
"""


@pytest.fixture(scope="session")
def half_ratio_server(tmp_path_factory):
    with ServerProcess(tmp_path_factory.mktemp("half_ratio"), CONFIG, "--notice-port", 0) as server:
        yield server


@pytest.fixture
def get_metric_delta(half_ratio_server):
    """Return a function that gives the change in a /v1/stats metric since the test started.

    Its arguments are the metric's keys, as in `get_metric_delta("passed_through", "group")`.
    """
    initial_stats = half_ratio_server.get_stats()

    def get_metric(stats, keys):
        for key in keys[:-1]:
            stats = stats.get(key, {})
        return stats.get(keys[-1], 0)

    return lambda *keys: round(get_metric(half_ratio_server.get_stats(), keys) - get_metric(initial_stats, keys), 10)
