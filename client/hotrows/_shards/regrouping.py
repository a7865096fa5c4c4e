"""What a client meets when other servers take the place of those that it knew."""

from hotrows._common.errors import Error, OutcomeUnknown, Reason


class Regrouped(Error):
    """Other servers have taken the place of the shards, as after a reshard."""


class NoShards(Regrouped):
    """The name leads to a server with whole tables."""


def past_settling(write_id: str) -> OutcomeUnknown:
    error = OutcomeUnknown(
        "this write was sent to servers that others have since taken the place of, as after a "
        "reshard, so nothing tells what became of it",
        advice="it was not sent again",
        reason=Reason.WRITE_FORGOTTEN,
    )
    error.write_id = write_id
    return error
