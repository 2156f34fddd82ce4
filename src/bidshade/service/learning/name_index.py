"""Bounded indexes for names that come from requests."""

from bidshade.service.storage.summary import OTHER_EXCHANGES


class NameIndex(dict[str, int]):
    """Maps each name to its 1-based index in `names`, and appends a new name to that list.

    Once there are `max_count` names, all new names share the index of "(other)".
    """

    def __init__(self, names: list[str], max_count: int) -> None:
        super().__init__((name, index) for index, name in enumerate(names, start=1))
        self._names, self._max_count = names, max_count

    def __missing__(self, name: str) -> int:
        if len(self) >= self._max_count and name != OTHER_EXCHANGES:
            return self[OTHER_EXCHANGES]
        self._names.append(name)
        return self.setdefault(name, len(self._names))
