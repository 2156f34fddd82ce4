"""Validate a log's sources in order, as one stream of batches."""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from functools import cached_property
from itertools import groupby, islice

import pyarrow as pa

from bidshade.core.errors import InputError
from bidshade.logs.formats.source import RawChunk, RowSource
from bidshade.logs.options import LogOptions
from bidshade.logs.parsing.column_names import NUMERIC_COLUMNS
from bidshade.logs.parsing.numbers import AmbiguousCellError
from bidshade.logs.streams import CHUNK_ROWS, prefetch_items, resize_batches
from bidshade.logs.validation.columns import ColumnMap, get_source_column_name
from bidshade.logs.validation.currencies import CurrencyValidator
from bidshade.logs.validation.prices import validate_price_units
from bidshade.logs.validation.source_validator import ColumnSelection, SourceValidator

_MAX_FILE_NOTES = 10  # per directory, which may hold thousands of files


class LogValidator:
    """One validation pass over all sources. Each file is parsed separately, whether listed or in a directory."""

    def __init__(
        self, sources: Sequence[RowSource], columns: ColumnMap, selection: ColumnSelection, options: LogOptions
    ) -> None:
        self._columns, self._selection, self._options = columns, selection, options
        self.currency_validator = CurrencyValidator(options.currency)
        self._validators = [*map(self._create_validator, sources)]

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        return self._validate_sources() if len(self._validators) == 1 else self._merge_batches()

    @property
    def skipped_count(self) -> int:
        return sum(validator.skipped_count for validator in self._validators)

    def collect_notes(self, row_count: int) -> tuple[str, ...]:
        """Return the notes of the completed pass. If `row_count` is 0, raise an InputError that includes them."""
        groups = [[*group] for _, group in groupby(self._validators, lambda validator: validator.source.argument_index)]
        notes = tuple(note for group in groups for note in _describe_argument(group))
        if not row_count:
            names = ", ".join(group[0].source.argument_name for group in groups)
            raise InputError(" ".join((f"{names} has no rows to read.", *notes)))
        return notes

    def _create_validator(self, source: RowSource) -> SourceValidator:
        return SourceValidator(source, self._columns, self._selection, self._options, self.currency_validator)

    def _merge_batches(self) -> Iterator[pa.RecordBatch]:
        """Concatenate the batches of small files, and validate price units on the first, which is a larger sample."""
        for index, batch in enumerate(resize_batches(self._validate_sources(), CHUNK_ROWS)):
            if index == 0:
                validate_price_units(
                    {name: batch[name].to_numpy() for name in self._selection.numeric_columns},
                    self._validators[0].source.argument_name,
                    {name: get_source_column_name(self._columns, name) for name in self._selection.numeric_columns},
                    self._options.price_units,
                )
            yield batch

    def _validate_sources(self) -> Iterator[pa.RecordBatch]:
        chunks = ((validator, chunk) for validator in self._validators for chunk in validator.read_chunks())
        with closing(prefetch_items(chunks)) as prefetched_chunks:
            for validator, chunk in prefetched_chunks:
                if len(batch := self._validate_chunk(validator, chunk)):
                    yield batch

    def _validate_chunk(self, validator: SourceValidator, chunk: RawChunk) -> pa.RecordBatch:
        """Validate `chunk`. If its decimal mark or date format is ambiguous, use the one that all sources share."""
        # Features such as 1,5 need the decimal mark even in a file whose prices are all integers.
        if not (validator.source.is_semicolon_delimited and self._options.features):
            with suppress(AmbiguousCellError):
                return validator.validate_chunk(chunk)
        if len(self._validators) > 1:
            decimal_mark, date_format = self._shared_formats
            validator.number_parser.decimal_mark = validator.number_parser.decimal_mark or decimal_mark
            validator.timestamp_parser.date_format = validator.timestamp_parser.date_format or date_format
        try:
            return validator.validate_chunk(chunk)
        except AmbiguousCellError as error:
            raise InputError(validator.format_cell_error(chunk, error.column, error.index, error.reason)) from None

    @cached_property
    def _shared_formats(self) -> tuple[str | None, str | None]:
        """The decimal mark and date format of the sources' first chunks. Each is None if absent or inconsistent."""
        probes = [self._create_validator(validator.source) for validator in self._validators]
        for probe in probes:
            with suppress(AmbiguousCellError):
                for chunk in islice(probe.read_chunks(), 1):
                    probe.parse_chunk(chunk)
        marks = {probe.number_parser.decimal_mark for probe in probes} - {None}
        formats = {probe.timestamp_parser.date_format for probe in probes} - {None}
        return marks.pop() if len(marks) == 1 else None, formats.pop() if len(formats) == 1 else None


def _describe_argument(validators: Sequence[SourceValidator]) -> Iterator[str]:
    """Yield the notes for the sources of one file, directory or data frame."""
    first_source = validators[0].source
    notes = []
    source_names = ChainMap(*(validator.columns for validator in validators))
    for name in dict.fromkeys((*validators[0].column_names, *source_names)):
        source_name = source_names[name]
        if files := [validator.source.name for validator in validators if name not in validator.columns]:
            notes.append(f"{source_name} is empty in {len(files):,} file(s) that lack it, such as {files[0]}.")
        if name in NUMERIC_COLUMNS and first_source.partitions.get(source_name):
            notes.append(f"{name} is read from partition directory names, as in {first_source.name}.")
    notes += dict.fromkeys(note for validator in validators for note in validator.source.notes)
    yield from notes[:_MAX_FILE_NOTES]
    if skipped_count := sum(validator.skipped_count for validator in validators):
        first_error = next(validator.first_error_message for validator in validators if validator.skipped_count)
        yield f"Skipped {skipped_count:,} bad row(s), the first at {first_error}."
    if ambiguous_count := sum(validator.timestamp_parser.dst_transition_row_count for validator in validators):
        yield (
            f"{first_source.argument_name} has {ambiguous_count:,} row(s) in an hour that a daylight saving "
            "transition repeats or skips; each was read as the earlier time."
        )
