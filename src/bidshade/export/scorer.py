"""The Scorer class: bidding from a snapshot in Python."""

import os
import threading

from bidshade.export.snapshot import Snapshot, find_snapshot, read_snapshot
from bidshade.shading.base import BaseShader


class Scorer(BaseShader):
    """A read-only model that bids from a snapshot, with the same prices as the native library.

    It has the `bid`, `bid_many`, `explain`, `get_win_probability` and `reseed` methods of `Shader`. It does not learn
    and has no budgets, so pass `pace` from your own pacer. Threads may share an instance, also during `reload`.

    Parameters
    ----------
    path : str or path-like
        A snapshot file, or a directory that contains `model.snapshot`.
    seed : int, optional
        The seed for exploration. By default, the random state of the exported shader continues.

    Attributes
    ----------
    model_version : int
        The version number of the snapshot in use.
    policy : str
        The snapshot's policy specification.
    tick : float
        The price increment in CPM.

    Raises
    ------
    InputError
        If the file is not a snapshot, is truncated or corrupt, or has another format version.
    OSError
        If the file cannot be read.

    Examples
    --------
    >>> import tempfile
    >>> from bidshade import Shader, export_model
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     scorer = Scorer(export_model(Shader("unshaded"), directory, snapshot_only=True))
    >>> scorer.bid(2.40, placement="top", max_bid=2.0).price
    2.0
    """

    def __init__(self, path: str | os.PathLike[str], seed: int | None = None) -> None:
        self.path, self._reload_lock = os.path.abspath(path), threading.Lock()  # noqa: PTH100 (symlinks stay unresolved)
        self._use_snapshot(read_snapshot(find_snapshot(self.path)))
        if seed is not None:
            self.reseed(seed)

    def reload(self) -> bool:
        """Read `path` again and switch to its snapshot. Other threads keep bidding while it loads.

        Returns
        -------
        bool
            Whether the snapshot differs from the one that was in use.

        Raises
        ------
        InputError, OSError
            As in the constructor. The scorer keeps its current snapshot.
        """
        with self._reload_lock:
            snapshot = read_snapshot(find_snapshot(self.path))
            if snapshot.checksum == self._checksum and snapshot.model_version == self.model_version:
                return False
            if snapshot.runner.engine is not self._engine:
                _ = snapshot.runner.engine.bid  # compiles the new policy before bids depend on it
            snapshot.runner.lock = self._lock
            with self._lock:
                snapshot.runner.arrays.rng[:] = self._arrays.rng
                self._use_snapshot(snapshot)
            return True

    def __repr__(self) -> str:
        return f"Scorer({self.path!r}, model_version={self.model_version})"

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (self.path,)

    def _use_snapshot(self, snapshot: Snapshot) -> None:
        self._attach_model(snapshot.policy, snapshot.runner)
        self.model_version, self._checksum = snapshot.model_version, snapshot.checksum
