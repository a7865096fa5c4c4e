"""Files that are written and read in one go, under one checksum."""

import numpy as np
from numpy.typing import NDArray

from hotrows_server._native import crc32c
from hotrows_server._store.disk.directory import Directory, Lease
from hotrows_server._store.disk.manifest import File
from hotrows_server._store.disk.table_files import write_at


def write_model(lease: Lease, name: str, onnx: bytes) -> File:
    directory, file = lease.directory, lease.name(f"-{name}.onnx")
    with directory.doing(f"save model '{name}'"):
        directory.require_room(len(onnx), f"model '{name}'")
        with directory.creating(file) as fd:
            checksum, size = write_at(fd, 0, np.frombuffer(onnx, np.uint8))
    return File(file, size, {"onnx": checksum})


def write_ids(lease: Lease, records: NDArray[np.uint8]) -> File:
    directory, file = lease.directory, lease.name(".ids")
    with directory.doing("save the ids of writes"), directory.creating(file) as fd:
        checksum, size = write_at(fd, 0, records)
    return File(file, size, {"ids": checksum})


def read_whole(directory: Directory, file: File) -> bytes:
    with directory.doing(f"read {file.name}"):
        data = directory.read(file.name)
    if [crc32c(data)] != list(file.checksums.values()):
        raise directory.damaged(file.name, "its checksum is wrong")
    return data
