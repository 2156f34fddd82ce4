from contextlib import closing

from bidshade.service.storage.factory import open_store
from bidshade.service.storage.lease_counters import format_lease_counter_name
from bidshade.service.storage.rollback import RollbackGuard

DAY = 86_400


def test_old_lease_counters_expire_but_latest_survive_a_wrong_clock(tmp_path):
    with closing(open_store(f"{tmp_path}/store")) as store, closing(open_store(f"{tmp_path}/spool")) as spool:
        guard = RollbackGuard(store, spool)
        daily_counters = [format_lease_counter_name(1, DAY, day * DAY, "Europe/Paris") for day in range(30)]
        lifetime_counter = format_lease_counter_name(2, 1e9, 0, None)
        for counter in (*daily_counters, lifetime_counter):
            guard.increment_counter(counter, 5, 10)
        guard.check_rollback()
        for now in (29.5 * DAY, 1e10):
            guard.drop_expired_counters(now)
            expected = {"heartbeat": 1} | dict.fromkeys((*daily_counters[27:], lifetime_counter), 5)
            assert store.get_counters() == spool.get_counters() == expected
