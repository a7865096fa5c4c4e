"""Joins rows from one source to keys from another."""

from collections.abc import Iterator
from dataclasses import replace

from hotrows._errors import InvalidRequest
from hotrows._formats.keys import to_keys
from hotrows._formats.source import Chunk, ReadOptions, Source
from hotrows._formats.tensor_source import checked_key_type
from hotrows._formats.tensors import Tensor
from hotrows._formats.values import Where


class WithKeys(Source):
    """A source of rows alone, with the keys of `keys=`."""

    def __init__(self, source: Source, keys: Tensor, what: str, options: ReadOptions) -> None:
        found = source.found
        if found.key_type is not None:
            raise InvalidRequest(
                "it has keys of its own; leave keys= out, or pass key_column=False to replace them"
            )
        self._source, self._keys = source, keys
        self._key_type = checked_key_type(what, keys, found.num_rows, options)
        self.name = source.name
        self.found = replace(found, key_type=self._key_type, details=found.details | {"keys": what})

    def chunks(self) -> Iterator[Chunk]:
        start = 0
        with self._keys.open() as read:
            for chunk in self._source.chunks():
                stop = start + len(chunk.rows)
                where = Where(start, super().where)
                yield chunk._replace(keys=to_keys(read(start, stop), self._key_type, where))
                start = stop

    def where(self, row: int) -> str:
        return self._source.where(row)
