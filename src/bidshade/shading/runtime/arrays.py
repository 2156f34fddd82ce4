"""The arrays of one shader, and the layout table through which kernels reach them from a single address."""

import mmap
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bidshade.budgeting.account import ACCOUNT
from bidshade.budgeting.buckets import EXCHANGE_SPEND, MAX_BUCKET_COUNT, PERIOD_SLOT_COUNT
from bidshade.budgeting.controller import CONTROLLER
from bidshade.budgeting.plan import TRAFFIC_PROFILE
from bidshade.core.jit import kernel, slicing_kernel
from bidshade.core.memory import view_memory
from bidshade.core.prices import Tick
from bidshade.core.rng import RandomState
from bidshade.core.saved import validate_field, validate_finite
from bidshade.shading.policy import MAX_FEATURES, Model, Policy
from bidshade.shading.runtime.pending import EMPTY, MAX_EXCHANGES, MAX_PENDING_BIDS, PENDING_BID, PENDING_QUEUE
from bidshade.shading.runtime.tables import TABLE_LAYOUT_SIZE, create_aligned_zeros, create_tables, view_table

# Offsets into the layout, an int64 array. It starts with 9 array addresses and the 2 fields of Tick. Then come the
# main table and the curve table, the 3 account arrays with their capacity, and the 3 budget callbacks.
_TABLES_OFFSET = 11
_ACCOUNTS_OFFSET = _TABLES_OFFSET + 2 * TABLE_LAYOUT_SIZE
_BUDGET_CALLS_OFFSET = _ACCOUNTS_OFFSET + 4
LAYOUT_SIZE = _BUDGET_CALLS_OFFSET + 3


class EngineState(NamedTuple):
    """The engine's state outside the policy's Model. The first three arrays are indexed by `account_index`."""

    accounts: NDArray[Any]
    controllers: NDArray[Any]
    exchange_spend: NDArray[Any]
    traffic_profile: Any  # a TRAFFIC_PROFILE of all auctions, which initializes a new budget's plan
    queue: Any  # a PENDING_QUEUE record
    pending_bids: NDArray[Any]
    address: int  # of the layout
    allowance: NDArray[np.float64]  # the output of `_decide_auction`: pacing multiplier, maximum bid in ticks
    decide_auction_address: int  # this and the next two are the callbacks in ./budget_calls.py, or 0 without a budget
    record_bid_address: int
    record_notice_address: int


def create_state_dtype(policy: Policy) -> np.dtype[Any]:
    fields = ((name, "f8") for name in policy.parameters)
    return np.dtype([*fields, *policy.state_fields, ("padding", "i8")], align=True)


def create_scratch_dtype(policy: Policy) -> np.dtype[Any]:
    return np.dtype([*policy.scratch_fields, ("padding", "i8")], align=True)


def create_constants_dtype(policy: Policy) -> np.dtype[Any]:
    fields = ((name, "f4", np.shape(number)) for name, number in policy.constants.items())
    return np.dtype([*fields, ("padding", "i8")], align=True)


def get_record(array: NDArray[Any]) -> Any:
    """Return `array[0]` with its fields as attributes, which is how a kernel expects it when run as plain Python."""
    return array.view(np.recarray)[0]


class ModelArrays:
    """The owner of all of one shader's arrays. Kernels receive `address`, the address of the layout table."""

    def __init__(
        self, policy: Policy, parameters: Mapping[str, float], tick: Tick, memory_mb: float, rng: RandomState
    ) -> None:
        self.tables = create_tables(policy, policy.row_width(parameters, tick), memory_mb)
        self.policy, self.parameters, self.tick, self.rng = policy, parameters, tick, rng
        self.policy_state = np.zeros(1, create_state_dtype(policy))
        for name, number in parameters.items():
            self.policy_state[name] = number
        self.constants = np.zeros(1, create_constants_dtype(policy))
        self.set_constants(policy.constants)
        self.scratch = create_aligned_zeros(1, create_scratch_dtype(policy))
        self.feature_buffer = np.zeros((2, MAX_FEATURES), np.uint64)
        self.traffic_profile, self.queue = np.zeros(1, TRAFFIC_PROFILE), np.zeros(1, PENDING_QUEUE)
        self.pending_bids = _mmap_zeros(MAX_PENDING_BIDS, PENDING_BID)
        self._layout = np.zeros(LAYOUT_SIZE, np.int64)
        self._allowance = np.zeros(2)
        arrays = (
            self.policy_state, self.rng, self.scratch, self.feature_buffer, self.constants, self.traffic_profile,
            self.queue, self.pending_bids, self._allowance,
        )  # fmt: skip
        table_layouts = tuple(number for table in self.tables for number in table.get_layout())
        write_model_layout(self._layout, tuple(array.ctypes.data for array in arrays), tick, table_layouts)
        self.address: int = self._layout.ctypes.data
        self._load_accounts(np.zeros(0, ACCOUNT), np.zeros(0, CONTROLLER), np.zeros(0, EXCHANGE_SPEND), 0)

    def set_constants(self, constants: Mapping[str, Any]) -> None:
        """Set the constants and initialize the policy state, before any learning.

        Only tests and benchmarks pass values other than `policy.constants`.
        """
        for name, number in constants.items():
            self.constants[name] = number
        self.policy.initialize_state(get_record(self.policy_state), get_record(self.constants))

    def set_budget_calls(self, addresses: tuple[int, int, int]) -> None:
        self._layout[_BUDGET_CALLS_OFFSET:] = addresses

    def reserve_accounts(self, count: int) -> None:
        """Grow the account arrays to hold at least `count` campaigns."""
        if count > len(self.accounts):
            capacity = max(count, 2 * len(self.accounts))  # doubling makes repeated growth take linear time
            self._load_accounts(self.accounts, self.controllers, self._get_used_exchange_spend(), capacity)

    def _get_used_exchange_spend(self) -> NDArray[Any]:
        return self.exchange_spend[self._get_exchange_mask()]

    def _get_exchange_mask(self) -> NDArray[np.bool_]:
        return np.arange(MAX_EXCHANGES) < self.accounts["exchange_count"][:, None]

    def _load_accounts(
        self, accounts: NDArray[Any], controllers: NDArray[Any], used_exchange_spend: NDArray[Any], capacity: int
    ) -> None:
        self.accounts, self.controllers = np.zeros(capacity, ACCOUNT), np.zeros(capacity, CONTROLLER)
        self.accounts[: len(accounts)], self.controllers[: len(accounts)] = accounts, controllers
        self.exchange_spend = _mmap_zeros(capacity * MAX_EXCHANGES, EXCHANGE_SPEND).reshape(capacity, MAX_EXCHANGES)
        self.exchange_spend[self._get_exchange_mask()] = used_exchange_spend
        arrays = (self.accounts, self.controllers, self.exchange_spend)
        self._layout[_ACCOUNTS_OFFSET:_BUDGET_CALLS_OFFSET] = (*(array.ctypes.data for array in arrays), capacity)

    def get_shared_state(self) -> dict[str, NDArray[Any]]:
        """Return a copy of the state that checkpoints share with replicas, except for the tables' rows.

        The keys are stored in model files. "own.FIELD" is a field of the policy state, `Model.own`.
        """
        return {
            **{f"own.{name}": self.policy_state[name].copy() for name, *_ in self.policy.state_fields},
            **{f"{table.prefix}table": table.header.copy() for table in self.tables},
            "constants": self.constants.copy(),
            "accounts": self.accounts.copy(),
            "controllers": self.controllers.copy(),
            "exchange_spend": self._get_used_exchange_spend(),
        }

    def get_local_state(self) -> dict[str, NDArray[Any]]:
        """Return a copy of the state that depends on this process's bids. Checkpoints omit it."""
        # Reading an unused buffer would page in all of it.
        pending = self.pending_bids if self.queue["newest_id"][0] else self.pending_bids[:0]
        return {
            "profile": self.traffic_profile.copy(),
            "queue": self.queue.copy(),
            "pending": pending[pending["state"] != EMPTY],
        }

    def load_local_state(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        pending = arrays["pending"]
        self.traffic_profile[:], self.queue[:] = arrays["profile"], arrays["queue"]
        validate_field("pending", pending, "feature_count", 0, MAX_FEATURES)
        validate_field("pending", pending, "exchange_index", 0, MAX_EXCHANGES - 1)
        validate_field("pending", pending, "low", 1, pending["high"])
        validate_field("pending", pending, "price_ticks", pending["low"], pending["high"])
        self.pending_bids[pending["id"] % MAX_PENDING_BIDS] = pending

    def load_shared_state(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        for table in self.tables:
            table.load_header(arrays)
        self.constants[:] = arrays["constants"].astype(self.constants.dtype, casting="equiv")
        for name, *_ in self.policy.state_fields:
            self.policy_state[name] = arrays[f"own.{name}"]
        accounts, exchange_spend = arrays["accounts"], arrays["exchange_spend"]
        if accounts.ndim != 1:
            raise ValueError(f"array 'accounts' has shape {accounts.shape}, expected one dimension")
        validate_field("accounts", accounts, "current_slot", 0, PERIOD_SLOT_COUNT - 1)
        validate_field("accounts", accounts, "exchange_count", 0, MAX_EXCHANGES)
        validate_field("exchange_spend", exchange_spend, "bucket_count", 0, MAX_BUCKET_COUNT)
        self._load_accounts(accounts, arrays["controllers"], exchange_spend, len(accounts))
        self.scratch.view(np.uint8)[:] = 0  # it may cache values derived from the previous state

    def validate_state(self) -> None:
        """Raise ValueError for loaded values that could make a kernel loop forever or index out of bounds."""
        for name, *_ in self.policy.state_fields:
            validate_finite(f"own.{name}", self.policy_state[name])
        for name in self.policy.constants:
            validate_finite(f"constants.{name}", self.constants[name])
        for table in self.tables:
            table.validate_rows()
        if not self.policy.has_valid_rows(self.tables[0].rows[: self.tables[0].row_count], self.parameters, self.tick):
            raise ValueError(f"array 'rows' contains a count or index that is out of range for {self.parameters}")


@kernel
def write_model_layout(layout: Any, addresses: tuple[int, ...], tick: Any, table_layouts: tuple[int, ...]) -> None:
    """Fill in what `view_model` reads. It needs the first five `addresses`, and `view_engine_state` four more."""
    for index, address in enumerate(addresses):
        layout[index] = address
    layout[9], layout[10] = tick
    for index, number in enumerate(table_layouts):
        layout[_TABLES_OFFSET + index] = number


@slicing_kernel
def view_model(address: int, state_dtype: Any, scratch_dtype: Any, constants_dtype: Any, row_type: Any) -> Model:
    """Return the Model at `ModelArrays.address`, given the dtypes of its records and rows."""
    layout = view_memory(address, (LAYOUT_SIZE,), np.int64)
    feature_buffer = view_memory(layout[3], (2, MAX_FEATURES), np.uint64)
    main_table = view_table(layout, _TABLES_OFFSET, row_type)
    return Model(
        view_memory(layout[0], (1,), state_dtype)[0],
        main_table.rows,
        view_memory(layout[1], (1,), np.uint64),
        Tick(float(layout[9]), float(layout[10])),
        view_memory(layout[2], (1,), scratch_dtype)[0],
        main_table.table,
        main_table.entries,
        main_table.chains,
        feature_buffer[0],
        feature_buffer[1],
        view_memory(layout[4], (1,), constants_dtype)[0],
        view_table(layout, _TABLES_OFFSET + TABLE_LAYOUT_SIZE, row_type),
    )


@slicing_kernel
def view_engine_state(address: int) -> EngineState:
    """Return the EngineState at `ModelArrays.address`."""
    layout = view_memory(address, (LAYOUT_SIZE,), np.int64)
    account_count = layout[_ACCOUNTS_OFFSET + 3]
    return EngineState(
        view_memory(layout[_ACCOUNTS_OFFSET], (account_count,), ACCOUNT),
        view_memory(layout[_ACCOUNTS_OFFSET + 1], (account_count,), CONTROLLER),
        view_memory(layout[_ACCOUNTS_OFFSET + 2], (account_count, MAX_EXCHANGES), EXCHANGE_SPEND),
        view_memory(layout[5], (1,), TRAFFIC_PROFILE)[0],
        view_memory(layout[6], (1,), PENDING_QUEUE)[0],
        view_memory(layout[7], (MAX_PENDING_BIDS,), PENDING_BID),
        address,
        view_memory(layout[8], (2,), np.float64),
        layout[_BUDGET_CALLS_OFFSET],
        layout[_BUDGET_CALLS_OFFSET + 1],
        layout[_BUDGET_CALLS_OFFSET + 2],
    )


def _mmap_zeros(count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Allocate zeros for a sparsely used array. NumPy's huge pages would commit far more memory than is written."""
    return np.frombuffer(mmap.mmap(-1, max(count * dtype.itemsize, 1), access=mmap.ACCESS_COPY), dtype, count)
