"""The asyncio model handle, and what its methods return."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy.typing import NDArray

from hotrows._compute import plan_named_inputs
from hotrows._dtypes import DENSE
from hotrows.v1 import hotrows_pb2 as pb

if TYPE_CHECKING:
    from hotrows._client import Client


class RunResult(Mapping[str, NDArray[Any]]):
    """A model's outputs by name, in its order. The arrays are the caller's own."""

    __slots__ = ("_outputs", "version")

    def __init__(self, outputs: dict[str, NDArray[Any]], version: int) -> None:
        self._outputs = outputs
        self.version = version
        """Of the model, and of all the rows that it was given."""

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._outputs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._outputs)

    def __len__(self) -> int:
        return len(self._outputs)

    def __repr__(self) -> str:
        return f"RunResult({self._outputs!r}, version={self.version})"


class Port(NamedTuple):
    """What an input takes, or an output gives."""

    dtype: str
    shape: tuple[int | str | None, ...] | None
    """A dynamic axis has a name, or None. The whole is None if the model does not say."""


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """A model as the server runs it."""

    name: str
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    dtype: str | None
    """As given to `load_model`."""
    ops: dict[str, int]
    """How many nodes of each op are left, once it is optimised."""
    device_bytes: int
    """Of its weights."""


def _port(port: pb.ModelInfo.Port) -> Port:
    shape = tuple(
        getattr(axis, kind) if (kind := axis.WhichOneof("kind")) else None for axis in port.shape
    )
    return Port(DENSE[port.dtype].name, None if port.any_shape else shape)


def model_info(message: pb.ModelInfo) -> ModelInfo:
    return ModelInfo(
        name=message.name,
        inputs={port.name: _port(port) for port in message.inputs},
        outputs={port.name: _port(port) for port in message.outputs},
        dtype=DENSE[message.dtype].name if message.dtype else None,
        ops=dict(sorted(message.ops.items())),
        device_bytes=message.device_bytes,
    )


class Model:
    """A handle for whichever model has this name. It can be pickled."""

    def __init__(self, client: "Client", name: str) -> None:
        self._client = client
        self._name = name

    @property
    def name(self) -> str:
        return self._name

    async def run(self, inputs: Mapping[str, Any], *, timeout: float | None = None) -> RunResult:
        """Run the model on its inputs, by name, and return its outputs.

        An input is an array, or a `Lookup`, a `Pool` or a `Stack`, whose rows stay on the device.
        The model and all rows are of one version. An input with a batch of one is repeated down
        the batch of the others.
        """
        transport, deadline = self._client._transport, self._client._deadline(timeout)
        planned = plan_named_inputs(inputs, transport.adopt)
        return RunResult(*await transport.run_model(self._name, planned, deadline))

    async def info(self, *, timeout: float | None = None) -> ModelInfo:
        """Return the model's inputs, outputs and size."""
        client, request = self._client, pb.GetModelRequest(name=self._name)
        return model_info(
            await client._transport.call("GetModel", request, client._deadline(timeout))
        )

    def __repr__(self) -> str:
        return f"<hotrows model {self._name!r} of {self._client._transport}>"
