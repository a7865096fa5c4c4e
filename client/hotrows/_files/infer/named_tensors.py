"""This module chooses the rows and the keys among the named tensors of a file."""

from collections.abc import Iterable, Mapping

from hotrows._common.errors import InvalidRequest
from hotrows._common.formatting import brief, format_list
from hotrows._files.conversion import is_float
from hotrows._files.infer.key_choice import is_key_name, is_plain_key_name
from hotrows._files.infer.matrix import open_matrix
from hotrows._files.source import ReadOptions
from hotrows._files.tensor_source import TensorSource
from hotrows._files.tensors import SourceTensor

Tensors = Mapping[str, SourceTensor]

# Entries with these names are never keys, although a dict of settings may happen to be as long as a
# small table.
_SETTINGS_NAMES = ("args", "cfg", "config", "hparams", "hyper_parameters")


def open_named(name: str, format: str, tensors: Tensors, options: ReadOptions) -> TensorSource:
    rows = _pick_rows(tensors, options)
    tensors[rows].check(f"tensor {brief(rows)}")
    keys = _pick_keys(tensors, rows, options) if len(tensors[rows].shape) == 2 else None
    details = {"rows": f"tensor {brief(rows)}"}
    if keys is not None:
        details["keys"] = f"tensor {brief(keys)}"
    if others := [brief(other) for other in tensors if other not in (rows, keys)]:
        details["left out"] = format_list(others, 5)
    if keys is None:
        return open_matrix(
            name, format, tensors[rows], options, reject_id_column=True, details=details
        )
    return TensorSource(name, format, options, tensors[rows], tensors[keys], details=details)


def _listed(tensors: Tensors, names: Iterable[str]) -> str:
    return format_list([f"{brief(name)} ({tensors[name].describe()})" for name in names])


def _find_tensor(tensors: Tensors, option: str, name: object) -> str:
    if isinstance(name, str) and name in tensors:
        return name
    # A model has hundreds of tensors, so the message lists the likeliest ones first.
    likely = sorted(tensors, key=lambda n: (str(name) not in n, len(tensors[n].shape) != 2))
    raise InvalidRequest(
        f"{option}={brief(name)} names no tensor; it has {_listed(tensors, likely)}"
    )


def _matrices(tensors: Tensors) -> list[str]:
    matrices = {name: tensor.dtype for name, tensor in tensors.items() if len(tensor.shape) == 2}
    # Unreadable tensors count too. Otherwise some other tensor would be loaded in place of an
    # unreadable table.
    floats = [name for name, dtype in matrices.items() if is_float(dtype) or dtype.kind == "O"]
    return floats or [name for name, dtype in matrices.items() if dtype.kind in "iu"]


def _pick_rows(tensors: Tensors, options: ReadOptions) -> str:
    if options.tensor is not None:
        return _find_tensor(tensors, "tensor", options.tensor)
    matrices = _matrices(tensors)
    if not matrices:
        raise InvalidRequest(
            f"no tensor has numbers in the shape [rows, dim]; it has {_listed(tensors, tensors)}"
        )
    codes = [n for n, t in tensors.items() if len(t.shape) == 2 and t.dtype.name.endswith("int8")]
    if codes:
        raise InvalidRequest(
            f"{_listed(tensors, codes)} may be quantized, and mean nothing without scales; to load "
            "a tensor's numbers as they are, pick it with tensor=: "
            + _listed(tensors, dict.fromkeys(matrices + codes))
        )
    if len(matrices) > 1:
        raise InvalidRequest(
            f"several tensors could be the rows; pass tensor=: {_listed(tensors, matrices)}"
        )
    return matrices[0]


def _pick_keys(tensors: Tensors, rows: str, options: ReadOptions) -> str | None:
    # This is False, or the index of a column in the rows' own tensor.
    if isinstance(options.key_column, int):
        return None
    if options.key_column is not None:
        return _find_tensor(tensors, "key_column", options.key_column)
    length = tensors[rows].shape[0]
    rivals = [name for name in _matrices(tensors) if name != rows]
    lists = {
        n: t for n, t in tensors.items() if t.shape and t.shape[1:] in ((), (1,)) and n != rows
    }
    candidates = [
        name
        for name, tensor in lists.items()
        if tensor.shape[0] == length
        and (tensor.dtype.kind in "iuOSUT" or is_key_name(name))
        and name.rpartition(".")[2] not in _SETTINGS_NAMES
    ]
    named = [name for name in candidates if is_key_name(name)]
    # If another matrix has the same number of rows, a list of keys may belong to that matrix.
    alike = [name for name in rivals if tensors[name].shape[0] == length]
    shares_parent = _parent(rows) in map(_parent, alike)
    siblings = [n for n in named if _parent(n) == _parent(rows) and not shares_parent]
    if len(chosen := siblings if alike else named) == 1:
        return chosen[0]
    if candidates:
        raise InvalidRequest(
            f"{_listed(tensors, candidates)} may or may not be the keys of {brief(rows)}; name "
            "the keys with key_column=, or pass key_column=False if there are none"
        )
    lengths = {tensors[name].shape[0] for name in rivals}
    for name, tensor in lists.items():
        # Elsewhere in a checkpoint, a name such as `args.gpu_ids` has nothing to do with the rows.
        near = _parent(name) in ("", _parent(rows))
        likely = near and is_key_name(name) and not is_float(tensor.dtype)
        if (likely or is_plain_key_name(name)) and tensor.shape[0] not in lengths:
            raise InvalidRequest(
                f"{brief(name)} has {tensor.shape[0]:,} keys, but {brief(rows)} has {length:,} "
                "rows; pass key_column=False to leave them out, and any others as keys="
            )
    return None


def _parent(name: str) -> str:
    return name.rpartition(".")[0]
