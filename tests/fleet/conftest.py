import pytest

from fleet.fixtures import REDIS_SERVER_PATH, Fleet, RedisProcess


@pytest.fixture(scope="session", autouse=True)
def require_redis():
    if REDIS_SERVER_PATH is None:
        pytest.skip("redis-server, or the executable set in REDIS_SERVER, is not on PATH")


@pytest.fixture
def redis(tmp_path):
    with RedisProcess(tmp_path / "redis") as server:
        yield server


@pytest.fixture
def fleet(tmp_path):
    with Fleet(tmp_path, "holdout = 0\n[exchanges.default]\ntimeout = 1\n") as fleet:
        yield fleet
