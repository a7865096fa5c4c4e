"""This module converts errors to and from the proto's Error message."""

from hotrows._common.errors import ERRORS, Error
from hotrows.v1 import hotrows_pb2 as pb

_OPTIONAL_FIELDS = "table", "op", "position", "count", "version"


def error_to_proto(error: Error) -> pb.Error:
    fields = {name: getattr(error, name) for name in _OPTIONAL_FIELDS}
    return pb.Error(
        name=type(error).__name__,
        message=str(error),
        reason=error.reason,
        advice=error._advice,
        **fields,
    )


def error_from_proto(message: pb.Error) -> Error:
    advice = message.advice
    problem = message.message.removesuffix(f"; {advice}") if advice else message.message
    fields = {name: getattr(message, name) for name in _OPTIONAL_FIELDS if message.HasField(name)}
    return ERRORS.get(message.name, Error)(problem, advice=advice, reason=message.reason, **fields)


def parse_error(message: bytes) -> Error:
    """Return the error in a serialized Error message. The native module calls this too."""
    return error_from_proto(pb.Error.FromString(message))
