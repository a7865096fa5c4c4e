"""This module defines the asyncio model handle."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from hotrows._common.planning.compute import plan_named_inputs
from hotrows._common.results import ModelInfo, RunResult, model_info
from hotrows._common.results import Port as Port  # Saved pickles look for it in this module.
from hotrows.v1 import hotrows_pb2 as pb

if TYPE_CHECKING:
    from hotrows._client import Client


class Model:
    """A `Model` is a handle to the model that currently has a given name. It can be pickled."""

    def __init__(self, client: "Client", name: str) -> None:
        self._client = client
        self._name = name

    @property
    def name(self) -> str:
        return self._name

    async def run(self, inputs: Mapping[str, Any], *, timeout: float | None = None) -> RunResult:
        """Run the model on its inputs, by name, and return its outputs.

        An input is an array, or a read op or a `Stack`, whose rows stay on the device.
        The model and all rows are of one version. An input with a batch of one is broadcast to
        the batch size of the others.
        """
        transport, deadline = self._client._transport, self._client._deadline(timeout)
        planned = plan_named_inputs(inputs, transport.to_array)
        return RunResult(*await transport.run_model(self._name, planned, deadline))

    async def info(self, *, timeout: float | None = None) -> ModelInfo:
        """Return the model's inputs, outputs and size."""
        request = pb.GetModelRequest(name=self._name)
        return model_info(await self._client._call("GetModel", request, timeout))

    def __repr__(self) -> str:
        return f"<hotrows model {self._name!r} of {self._client._transport}>"
