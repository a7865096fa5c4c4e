"""The table that a run makes for itself, and removes."""

import contextlib
import secrets
from collections.abc import Callable, Iterator

import hotrows
from hotrows_server._cli.bench.load import Load
from hotrows_server._cli.bench.samples import INIT

# Slower than any server fills a new table. `--timeout` alone is meant for one small request.
_BYTES_A_SECOND = 10 << 20
_REMOVAL_SECONDS = 30


@contextlib.contextmanager
def scratch_table(
    db: hotrows.Client, load: Load, left_behind: Callable[[str], None]
) -> Iterator[str]:
    """Yield the table's name. A failure to remove it goes to `left_behind`, to hide no other."""
    name = f"bench-{secrets.token_hex(6)}"
    patience = load.setup_seconds + load.table_bytes / _BYTES_A_SECOND
    may_exist = True
    try:
        try:
            db.create_table(name, dim=load.dim, num_rows=load.rows, init=INIT, timeout=patience)
        except hotrows.OutcomeUnknown:
            raise hotrows.OutcomeUnknown(
                f"the server did not answer the creation of table '{name}'; see that it is "
                "running, and raise --timeout or lower --rows"
            ) from None
        except hotrows.Error as error:
            may_exist = False
            raise type(error)(
                f"cannot make a table of --rows {load.rows:,} by --dim {load.dim:,}: {error}"
            ) from None
        yield name
    finally:
        if may_exist:
            try:
                # So that a server that has gone is not waited for as long.
                db.wait_ready(timeout=load.setup_seconds)
                # Changes to tables take turns, so this follows a creation that is still running.
                db.drop_table(name, timeout=patience + _REMOVAL_SECONDS)
            except hotrows.NotFound:
                pass
            except hotrows.Error as error:
                left_behind(
                    f"table '{name}' may be left on the server; remove it with "
                    f"db.drop_table('{name}'). Removing it failed: {error}"
                )
