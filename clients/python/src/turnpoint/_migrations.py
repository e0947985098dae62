"""Brings blobs that an older agent wrote up to date."""

from __future__ import annotations

from collections.abc import Callable

from ._errors import NewerSchema, NotFound, OlderSchema
from ._layers import Layers

Migration = Callable[[bytes], bytes]


class Migrations:
    def __init__(self) -> None:
        self._steps: dict[tuple[str, int], Migration] = {}

    def register(self, name: str, schema: int) -> Callable[[Migration], Migration]:
        """Decorates a function that takes this blob from `schema` to the next."""

        def add(step: Migration) -> Migration:
            self._steps[name, schema] = step
            return step

        return add

    def load(self, layers: Layers | None, name: str, schema: int) -> bytes:
        """A blob's data, in that schema."""
        blob = layers.blobs.get(name) if layers else None
        if blob is None:
            raise NotFound(f"that turn has no blob called {name!r}")
        written = f"{name!r} was written by schema {blob.schema}"
        if blob.schema > schema:
            raise NewerSchema(f"{written}, and this agent reads {schema}; use a newer one")
        data = blob.data
        for older in range(blob.schema, schema):
            if (name, older) not in self._steps:
                raise OlderSchema(f"{written}; register a migration from {older} to {older + 1}")
            data = self._steps[name, older](data)
        return data
