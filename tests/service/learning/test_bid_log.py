"""The bid log's identifiers and predictions, and reading it back."""

import pandas as pd
import pytest
from simulated_service import SimulatedService

from bidshade.logs.reader import read_log


def create_service(directory, policy):
    config = f'policy = "{policy}"\nholdout = 0\nbid_log = "{directory}/bids"\n[exchanges.default]\ntimeout = 1'
    return SimulatedService(directory, config)


def test_row_has_the_ids_the_model_version_and_the_prediction_at_bid_time(tmp_path):
    expected = []
    with create_service(tmp_path, "landscape") as service:
        for index in range(30):
            body = {"value": 3, "arm": "holdout" if index % 10 == 9 else "landscape", "auction_id": index}
            explanation, reply = service.post("/v1/explain", **body), service.post("/v1/bid", **body)
            service.post("/v1/feedback", id=reply["id"], won=index % 2 == 0)
            prediction = (explanation["model_version"], pytest.approx(explanation["chance"]))
            expected.append((str(index), reply["id"], *(prediction if body["arm"] == "landscape" else (None, None))))
            service.advance_clock(1)
        service.advance_clock(30)
    log = pd.read_parquet(tmp_path / "bids")[["auction_id", "bid_id", "model_version", "win_probability"]]
    assert [*log.astype(object).where(log.notna(), None).itertuples(index=False, name=None)] == expected
    assert log["model_version"].max() > 10


@pytest.mark.parametrize("auction_id", [None, "repeated"])
def test_every_row_is_read_back_whatever_its_auction_id(tmp_path, auction_id):
    with create_service(tmp_path, "fixed-ratio") as service:
        for index in range(20):
            bid_id = service.request_bid(2, auction_id=auction_id)["id"]
            service.post("/v1/feedback", id=bid_id, won=index % 2 == 0, submitted_price=2.5 if index < 2 else None)
        service.advance_clock(30)
    log = read_log(tmp_path / "bids")
    assert (log.rows, log.skipped) == (20, 0)


def test_openrtb_and_routed_bids_have_the_auction_id(tmp_path):
    with create_service(tmp_path, "fixed-ratio") as service:
        request, bid = {"id": "r" * 300, "at": 1, "imp": [{"id": "1"}]}, {"impid": "1", "price": 4}
        response = service.post("/v1/openrtb", request=request, response={"seatbid": [{"bid": [bid]}]})
        bid_ids = [response["seatbid"][0]["bid"][0]["ext"]["bidshade"]["id"]]
        bid_ids.append(service.post("/v1/route", auction_id="routed", offers={"a": {"value": 4}})["id"])
        for bid_id in bid_ids:
            service.post("/v1/feedback", id=bid_id, won=True)
        service.request_bid(1, floor=2, auction_id="no bid")
        service.advance_clock(30)
    log = pd.read_parquet(tmp_path / "bids").fillna({"bid_id": ""})
    expected = {"r" * 256: bid_ids[0], "routed": bid_ids[1], "no bid": ""}
    assert dict(zip(log["auction_id"], log["bid_id"], strict=True)) == expected
    assert log["win_probability"].isna().all() and (log["model_version"] == 0).all()
