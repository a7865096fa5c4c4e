"""This module implements `hotrows status`."""

import dataclasses
import datetime
import itertools
import json
import os
import time
from collections.abc import Iterable
from typing import Annotated, Any

from rich.table import Column, Table

import hotrows
from hotrows._common.errors import Reason
from hotrows._common.formatting import format_bytes
from hotrows._common.results import ModelInfo, Port, model_info, table_info
from hotrows._common.shard_rules import format_shards
from hotrows.v1 import hotrows_pb2 as pb
from hotrows_server._cli import common

_TEXT_TITLES = "table", "keys", "dtype", "optimizer"
_NUMBER_TITLES = "rows", "dim", "steps", "memory"


def table_json(info: hotrows.TableInfo) -> dict[str, Any]:
    plain = vars(info).copy()
    for field in ("init", "optimizer"):
        plain[field] = {"kind": type(plain[field]).__name__, **vars(plain[field])}
    return plain


def _model_json(info: ModelInfo) -> dict[str, Any]:
    plain = dataclasses.asdict(info)
    for field in ("inputs", "outputs"):
        plain[field] = {name: port._asdict() for name, port in plain[field].items()}
    return plain


def _format_ports(ports: dict[str, Port]) -> str:
    """Format a model's inputs or outputs, escaping any terminal control codes in their names."""

    def format_port(name: str, port: Port) -> str:
        name = name if name.isprintable() else ascii(name)
        if port.shape is None:
            return name
        axes = ("?" if axis is None or not str(axis).isprintable() else axis for axis in port.shape)
        return f"{name}[{', '.join(map(str, axes))}]"

    return "\n".join(format_port(*each) for each in ports.items())


def _grid(*columns: Column | str) -> Table:
    return Table(*columns, box=None, pad_edge=False)


def _print_models(models: list[ModelInfo]) -> None:
    names = [Column(title, overflow="fold") for title in ("model", "inputs", "outputs")]
    grid = _grid(*names, "dtype", Column("memory", justify="right"))
    for info in models:
        ports = _format_ports(info.inputs), _format_ports(info.outputs)
        grid.add_row(info.name, *ports, info.dtype or "as written", format_bytes(info.device_bytes))
    common.console().print("", grid)


def _format_memory(info: hotrows.TableInfo) -> str:
    on_host = f" + {format_bytes(info.host_bytes)} on the host" if info.host_bytes else ""
    return format_bytes(info.device_bytes) + on_host


def _format_storage(state: pb.Status) -> str:
    release = f"; release {state.release}" if state.release else ""
    if state.durability == "none":
        return f"in memory alone{release}"
    age = datetime.timedelta(seconds=max(0, round(time.time() - state.snapshot_time)))
    snapshot = f"last snapshot {age} ago" if state.snapshot_time else "no snapshot yet"
    return (
        f"durability {state.durability}; {snapshot}; {format_bytes(state.log_bytes)} of "
        f"log{release}"
    )


def _uptime(state: pb.Status) -> datetime.timedelta:
    return datetime.timedelta(seconds=round(state.uptime_seconds))


def _print_shards(shards: dict[str, pb.Status], transport: str) -> None:
    numbers = [Column(title, justify="right") for title in ("up", "version", "rows", "free")]
    grid = _grid("shard", "address", "hotrows", "device", *numbers, "storage")
    for index, (address, state) in enumerate(shards.items()):
        grid.add_row(
            f"{index}/{len(shards)}",
            address,
            state.server_version,
            f"{state.device} ({state.device_name})",
            str(_uptime(state)),
            f"{state.version:,}",
            f"{sum(table.size for table in state.tables):,}",
            format_bytes(state.memory_free_bytes),
            _format_storage(state),
        )
    common.console().print(grid, f"calls from here go by {transport}\n")


def _warn_of_drift(shards: dict[str, pb.Status]) -> None:
    """Warn of each table that the shards do not all hold with the same stamp and steps."""
    parts = [{table.name: table for table in state.tables} for state in shards.values()]
    for name in sorted({name for each in parts for name in each}):
        if missing := [index for index, each in enumerate(parts) if name not in each]:
            print(f"warning: {name} is missing on {format_shards(missing)}")
        elif len({each[name].stamp for each in parts}) > 1:
            print(f"warning: the shards hold parts of different loads of {name}")
        elif len(set(steps := [each[name].steps for each in parts])) > 1:
            print(
                f"warning: the shards have taken {steps} steps of {name}; unless it is being "
                "trained just now, some lack a write"
            )


def _print_server(server: str, transport: str, state: pb.Status) -> None:
    common.console().print(
        f"hotrows {state.server_version} at {server}, up {_uptime(state)}, at version "
        f"{state.version:,}\n"
        f"{state.device} ({state.device_name}): {format_bytes(state.memory_free_bytes)} free "
        f"of {format_bytes(state.memory_total_bytes)}\n"
        f"matmul: {state.matmul}; convolution: {state.convolution}\n"
        f"{_format_storage(state)}\n"
        f"calls from here go by {transport}\n"
    )


def _aligned(rows: list[tuple[str, ...]], left_columns: int) -> Iterable[str]:
    """Return a line for each row. The columns after `left_columns` are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = (f"{{:{'<' if at < left_columns else '>'}{width}}}" for at, width in enumerate(widths))
    return itertools.starmap("  ".join(cells).format, rows)


def _print_tables(tables: list[hotrows.TableInfo]) -> None:
    console = common.console()
    if not tables:
        console.print("No tables yet. Make one with hotrows.connect(...).create_table(...).")
        return
    rows = [
        (
            info.name,
            info.key_type if info.num_rows is None else "dense",
            info.dtype,
            f"{type(info.optimizer).__name__}(lr={info.optimizer.lr:g})",
            *(f"{number:,}" for number in (info.size, info.dim, info.steps)),
            _format_memory(info),
        )
        for info in tables
    ]
    # A table of rich's would take seconds to lay out thousands of rows.
    titles, *lines = _aligned([(*_TEXT_TITLES, *_NUMBER_TITLES), *rows], len(_TEXT_TITLES))
    console.print(titles, style="bold", soft_wrap=True)
    print("\n".join(lines))


def _status_json(state: pb.Status) -> dict[str, Any]:
    plain = {field.name: getattr(state, field.name) for field in state.DESCRIPTOR.fields}
    plain["models"] = [_model_json(model_info(model)) for model in state.models]
    return plain | {"tables": [table_json(table_info(table)) for table in state.tables]}


def _fetch_status(db: hotrows.Client) -> tuple[pb.Status, dict[str, pb.Status], str]:
    with db:
        state = db._status()
        db._wait_for_lane()
        return state, db._shard_statuses(), db.transport


def _check_interval(interval: float, watch: bool) -> None:
    # The variable may be set for a whole shell or container, so it is no error without --watch.
    if not watch and "HOTROWS_INTERVAL" not in os.environ:
        raise hotrows.InvalidRequest("--interval needs --watch")
    if watch and not 0.1 <= interval <= 3600:
        raise hotrows.InvalidRequest(f"--interval must be 0.1 to 3,600 seconds, not {interval:g}")


@common.with_server_options
def status(
    target: common.ServerTarget,
    watch: Annotated[
        bool, common.option("--watch", "Show rates and latency live, until Ctrl-C.")
    ] = False,
    interval: Annotated[
        float | None,
        common.option("--interval", "Between the frames of --watch.", "SECONDS", show_default="1"),
    ] = None,
    as_json: common.Json = False,
) -> None:
    """Show a server's device, memory, tables and models."""
    if interval is not None:
        _check_interval(interval, watch)
    if watch and len(target.addresses) > 1:
        raise hotrows.InvalidRequest(
            "--watch shows one server; give one shard's address, or see all on the dashboard"
        )
    if watch:
        # Imported here, so that the other commands start sooner.
        from hotrows_server._cli.watch.command import watch_server

        watch_server(target, interval or 1.0, as_json)
        return
    try:
        state, shards, transport = _fetch_status(target.connect())
        server = target.address
    except hotrows.InvalidRequest as error:
        if len(target.addresses) > 1 or error.reason != Reason.SHARDS_MISSING:
            raise
        state, shards, transport = _fetch_status(target.connect_single())
        server = f"{target.address} (one shard alone)"
    if as_json:
        plain = _status_json(state) | {"transport": transport}
        if shards:
            plain["version"] = [each.version for each in shards.values()]
            plain["shards"] = [{"address": at} | _status_json(each) for at, each in shards.items()]
        print(json.dumps(plain, indent=2))
        return
    if shards:
        _print_shards(shards, transport)
    else:
        _print_server(server, transport, state)
    _print_tables([table_info(table) for table in state.tables])
    _warn_of_drift(shards)
    if state.models:
        _print_models([model_info(model) for model in state.models])
