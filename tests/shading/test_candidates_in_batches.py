import numpy as np
import pyarrow as pa
import pytest

from bidshade import Budget, InputError, Shader

ADS = [
    [{"id": "a", "cpm": 2.0, "campaign": "small"}, {"id": "b", "cpc": 0.5, "ctr": 0.003, "campaign": None}],
    [{"id": "c", "cpc": 0.5, "ctr": 0.006}],
    [],
]


@pytest.mark.parametrize("column", [ADS, pa.array(ADS)])
def test_batch_candidates_match_single_calls(column):
    single, batched = (Shader(budgets={"small": Budget(1e-6), "large": Budget(100)}) for _ in range(2))
    expected_bids = [single.bid(candidates=ads, campaign="large", timestamp=10.0) for ads in ADS]
    bids = batched.bid_many(candidates=column, campaign="large", timestamp=10.0)
    np.testing.assert_equal(bids.prices, [bid.price or np.nan for bid in expected_bids])
    assert bids.candidates == [bid.candidate for bid in expected_bids]
    assert batched.spending("large") == single.spending("large") and batched.spending("large")["held"] > 0


def test_invalid_candidate_error_names_row_index():
    with pytest.raises(InputError, match="at index 1"):
        Shader().bid_many(candidates=[[], [{"cpc": 1}]])
