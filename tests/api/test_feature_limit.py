"""Every interface accepts 32 features, and rejects 33."""

import msgspec
import numpy as np
import pyarrow as pa
import pytest

import bidshade
from bidshade import InputError, Shader
from bidshade.service.http.schemas import BidBody


def create_features(count):
    return {f"feature_{index}": index + 0.5 for index in range(count)}


def test_single_and_batch_calls_enforce_the_feature_limit():
    single, batch, features = Shader("logistic"), Shader("logistic"), create_features(32)
    for index in range(40):
        bid, bids = single.bid(2.4, features=features), batch.bid_many([2.4], features=features)
        assert bids.prices[0] == bid.price
        single.observe(bid, index % 2)
        batch.observe_many(bids, index % 2)
    assert np.count_nonzero(single.state().arrays["own.numeric_feature_names"]) == 32
    with pytest.raises(InputError, match="at most 32 entries, got 33"):
        single.bid(2.4, features=create_features(33))
    with pytest.raises(InputError, match="at most 32 entries, got 33"):
        batch.bid_many([2.4], features=create_features(33))


def test_replay_enforces_the_feature_limit():
    log = pa.Table.from_pylist([{"value": 2.0, "market_price": 0.01} | create_features(33)] * 4)
    assert bidshade.replay(log, "logistic", features=[*create_features(32)]).table()["wins"].to_pylist() == [4]
    with pytest.raises(InputError, match="at most 32 entries, got 33"):
        bidshade.replay(log, "logistic", features=[*create_features(33)])


def test_service_schema_enforces_the_feature_limit():
    assert len(msgspec.convert({"value": 2.4, "features": create_features(32)}, BidBody).features) == 32
    with pytest.raises(msgspec.ValidationError, match="length <= 32"):
        msgspec.convert({"value": 2.4, "features": create_features(33)}, BidBody)
