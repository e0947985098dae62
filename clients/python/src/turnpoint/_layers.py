"""An agent's state in layers, which a restore brings back from one moment. No I/O."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from .v1 import turnpoint_pb2 as pb


@dataclass(frozen=True)
class Blob:
    data: bytes = field(repr=False)
    schema: int = 1
    """The version of its layout."""


@dataclass(frozen=True)
class Layers:
    """Each turn in which the agent has run a command must give all of these again."""

    blobs: Mapping[str, Blob] = field(default_factory=dict)
    references: Mapping[str, str] = field(default_factory=dict)
    """The version of each outside thing that the agent has read."""

    @classmethod
    def _of(cls, layers: pb.Layers) -> Layers:
        blobs = {name: Blob(it.data, it.schema) for name, it in layers.blobs.items()}
        return cls(blobs, dict(layers.references))

    def _message(self) -> pb.Layers:
        blobs = {name: pb.Blob(schema=it.schema, data=it.data) for name, it in self.blobs.items()}
        return pb.Layers(blobs=blobs, references=self.references)
