"""An example bidder. In the exported directory: python python/example.py ."""

import sys
import threading
import time

import bidshade


def reload_periodically(scorer: bidshade.Scorer, interval_seconds: float) -> None:
    while True:
        time.sleep(interval_seconds)
        try:
            scorer.reload()
        except (bidshade.InputError, OSError) as error:
            print(f"keeping the previous snapshot: {error}", file=sys.stderr)


def main() -> None:
    if len(sys.argv) != 2:
        raise SystemExit("usage: example.py SNAPSHOT_OR_DIRECTORY")
    scorer = bidshade.Scorer(sys.argv[1])  # share one Scorer between all threads
    threading.Thread(target=reload_periodically, args=(scorer, 10.0), daemon=True).start()

    features = {"exchange": "adx1", "viewability": 0.25}
    bid = scorer.bid(2.40, floor=0.30, placement="top", features=features, timestamp=time.time(), max_bid=2.0)
    print("no bid" if bid.price is None else f"bid {bid.price} CPM, model version {scorer.model_version}")


if __name__ == "__main__":
    main()
