from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DTYPE_UNSPECIFIED: _ClassVar[DType]
    DTYPE_FLOAT32: _ClassVar[DType]
    DTYPE_FLOAT16: _ClassVar[DType]
    DTYPE_BFLOAT16: _ClassVar[DType]
    DTYPE_INT32: _ClassVar[DType]
    DTYPE_INT64: _ClassVar[DType]
    DTYPE_UINT32: _ClassVar[DType]
    DTYPE_UINT64: _ClassVar[DType]
    DTYPE_INT8: _ClassVar[DType]
    DTYPE_STRING: _ClassVar[DType]
    DTYPE_BOOL: _ClassVar[DType]

class Missing(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    MISSING_INIT: _ClassVar[Missing]
    MISSING_ERROR: _ClassVar[Missing]
    MISSING_SKIP: _ClassVar[Missing]

class Mode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    MODE_SUM: _ClassVar[Mode]
    MODE_MEAN: _ClassVar[Mode]
    MODE_MAX: _ClassVar[Mode]

class Metric(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    METRIC_DOT: _ClassVar[Metric]
    METRIC_COSINE: _ClassVar[Metric]
    METRIC_L2: _ClassVar[Metric]

class Placement(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PLACEMENT_DEVICE: _ClassVar[Placement]
    PLACEMENT_HOST: _ClassVar[Placement]
DTYPE_UNSPECIFIED: DType
DTYPE_FLOAT32: DType
DTYPE_FLOAT16: DType
DTYPE_BFLOAT16: DType
DTYPE_INT32: DType
DTYPE_INT64: DType
DTYPE_UINT32: DType
DTYPE_UINT64: DType
DTYPE_INT8: DType
DTYPE_STRING: DType
DTYPE_BOOL: DType
MISSING_INIT: Missing
MISSING_ERROR: Missing
MISSING_SKIP: Missing
MODE_SUM: Mode
MODE_MEAN: Mode
MODE_MAX: Mode
METRIC_DOT: Metric
METRIC_COSINE: Metric
METRIC_L2: Metric
PLACEMENT_DEVICE: Placement
PLACEMENT_HOST: Placement

class Tensor(_message.Message):
    __slots__ = ("dtype", "shape", "data", "ints", "floats", "strings", "scalar")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    INTS_FIELD_NUMBER: _ClassVar[int]
    FLOATS_FIELD_NUMBER: _ClassVar[int]
    STRINGS_FIELD_NUMBER: _ClassVar[int]
    SCALAR_FIELD_NUMBER: _ClassVar[int]
    dtype: DType
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    ints: _containers.RepeatedScalarFieldContainer[int]
    floats: _containers.RepeatedScalarFieldContainer[float]
    strings: _containers.RepeatedScalarFieldContainer[str]
    scalar: bool
    def __init__(self, dtype: _Optional[_Union[DType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ..., ints: _Optional[_Iterable[int]] = ..., floats: _Optional[_Iterable[float]] = ..., strings: _Optional[_Iterable[str]] = ..., scalar: _Optional[bool] = ...) -> None: ...

class Bags(_message.Message):
    __slots__ = ("lengths", "offsets", "mode", "weights", "padding_id", "padding_key")
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    PADDING_ID_FIELD_NUMBER: _ClassVar[int]
    PADDING_KEY_FIELD_NUMBER: _ClassVar[int]
    lengths: Tensor
    offsets: Tensor
    mode: Mode
    weights: Tensor
    padding_id: int
    padding_key: str
    def __init__(self, lengths: _Optional[_Union[Tensor, _Mapping]] = ..., offsets: _Optional[_Union[Tensor, _Mapping]] = ..., mode: _Optional[_Union[Mode, str]] = ..., weights: _Optional[_Union[Tensor, _Mapping]] = ..., padding_id: _Optional[int] = ..., padding_key: _Optional[str] = ...) -> None: ...

class Lookup(_message.Message):
    __slots__ = ("table", "ids", "missing", "dtype", "stamp", "padding_id", "padding_key")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    PADDING_ID_FIELD_NUMBER: _ClassVar[int]
    PADDING_KEY_FIELD_NUMBER: _ClassVar[int]
    table: str
    ids: Tensor
    missing: Missing
    dtype: DType
    stamp: int
    padding_id: int
    padding_key: str
    def __init__(self, table: _Optional[str] = ..., ids: _Optional[_Union[Tensor, _Mapping]] = ..., missing: _Optional[_Union[Missing, str]] = ..., dtype: _Optional[_Union[DType, str]] = ..., stamp: _Optional[int] = ..., padding_id: _Optional[int] = ..., padding_key: _Optional[str] = ...) -> None: ...

class Pool(_message.Message):
    __slots__ = ("table", "ids", "missing", "bags", "stamp")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    BAGS_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    table: str
    ids: Tensor
    missing: Missing
    bags: Bags
    stamp: int
    def __init__(self, table: _Optional[str] = ..., ids: _Optional[_Union[Tensor, _Mapping]] = ..., missing: _Optional[_Union[Missing, str]] = ..., bags: _Optional[_Union[Bags, _Mapping]] = ..., stamp: _Optional[int] = ...) -> None: ...

class Features(_message.Message):
    __slots__ = ("tables", "ids", "missing", "dtype", "bags", "stamps")
    TABLES_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    BAGS_FIELD_NUMBER: _ClassVar[int]
    STAMPS_FIELD_NUMBER: _ClassVar[int]
    tables: _containers.RepeatedScalarFieldContainer[str]
    ids: Tensor
    missing: Missing
    dtype: DType
    bags: Bags
    stamps: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tables: _Optional[_Iterable[str]] = ..., ids: _Optional[_Union[Tensor, _Mapping]] = ..., missing: _Optional[_Union[Missing, str]] = ..., dtype: _Optional[_Union[DType, str]] = ..., bags: _Optional[_Union[Bags, _Mapping]] = ..., stamps: _Optional[_Iterable[int]] = ...) -> None: ...

class Put(_message.Message):
    __slots__ = ("table", "ids", "rows", "stamp")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    table: str
    ids: Tensor
    rows: Tensor
    stamp: int
    def __init__(self, table: _Optional[str] = ..., ids: _Optional[_Union[Tensor, _Mapping]] = ..., rows: _Optional[_Union[Tensor, _Mapping]] = ..., stamp: _Optional[int] = ...) -> None: ...

class Update(_message.Message):
    __slots__ = ("table", "ids", "missing", "bags", "gradients", "lr", "stamp", "padding_id", "padding_key")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    BAGS_FIELD_NUMBER: _ClassVar[int]
    GRADIENTS_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    PADDING_ID_FIELD_NUMBER: _ClassVar[int]
    PADDING_KEY_FIELD_NUMBER: _ClassVar[int]
    table: str
    ids: Tensor
    missing: Missing
    bags: Bags
    gradients: Tensor
    lr: float
    stamp: int
    padding_id: int
    padding_key: str
    def __init__(self, table: _Optional[str] = ..., ids: _Optional[_Union[Tensor, _Mapping]] = ..., missing: _Optional[_Union[Missing, str]] = ..., bags: _Optional[_Union[Bags, _Mapping]] = ..., gradients: _Optional[_Union[Tensor, _Mapping]] = ..., lr: _Optional[float] = ..., stamp: _Optional[int] = ..., padding_id: _Optional[int] = ..., padding_key: _Optional[str] = ...) -> None: ...

class UpdateFeatures(_message.Message):
    __slots__ = ("tables", "ids", "missing", "bags", "gradients", "lr", "stamps")
    TABLES_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    BAGS_FIELD_NUMBER: _ClassVar[int]
    GRADIENTS_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    STAMPS_FIELD_NUMBER: _ClassVar[int]
    tables: _containers.RepeatedScalarFieldContainer[str]
    ids: Tensor
    missing: Missing
    bags: Bags
    gradients: Tensor
    lr: float
    stamps: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tables: _Optional[_Iterable[str]] = ..., ids: _Optional[_Union[Tensor, _Mapping]] = ..., missing: _Optional[_Union[Missing, str]] = ..., bags: _Optional[_Union[Bags, _Mapping]] = ..., gradients: _Optional[_Union[Tensor, _Mapping]] = ..., lr: _Optional[float] = ..., stamps: _Optional[_Iterable[int]] = ...) -> None: ...

class Delete(_message.Message):
    __slots__ = ("table", "ids", "stamp")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    table: str
    ids: Tensor
    stamp: int
    def __init__(self, table: _Optional[str] = ..., ids: _Optional[_Union[Tensor, _Mapping]] = ..., stamp: _Optional[int] = ...) -> None: ...

class ReadOp(_message.Message):
    __slots__ = ("lookup", "pool", "features")
    LOOKUP_FIELD_NUMBER: _ClassVar[int]
    POOL_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    lookup: Lookup
    pool: Pool
    features: Features
    def __init__(self, lookup: _Optional[_Union[Lookup, _Mapping]] = ..., pool: _Optional[_Union[Pool, _Mapping]] = ..., features: _Optional[_Union[Features, _Mapping]] = ...) -> None: ...

class WriteOp(_message.Message):
    __slots__ = ("put", "update", "delete", "update_features")
    PUT_FIELD_NUMBER: _ClassVar[int]
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    DELETE_FIELD_NUMBER: _ClassVar[int]
    UPDATE_FEATURES_FIELD_NUMBER: _ClassVar[int]
    put: Put
    update: Update
    delete: Delete
    update_features: UpdateFeatures
    def __init__(self, put: _Optional[_Union[Put, _Mapping]] = ..., update: _Optional[_Union[Update, _Mapping]] = ..., delete: _Optional[_Union[Delete, _Mapping]] = ..., update_features: _Optional[_Union[UpdateFeatures, _Mapping]] = ...) -> None: ...

class ReadRequest(_message.Message):
    __slots__ = ("ops",)
    OPS_FIELD_NUMBER: _ClassVar[int]
    ops: _containers.RepeatedCompositeFieldContainer[ReadOp]
    def __init__(self, ops: _Optional[_Iterable[_Union[ReadOp, _Mapping]]] = ...) -> None: ...

class ReadResult(_message.Message):
    __slots__ = ("rows", "found")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    FOUND_FIELD_NUMBER: _ClassVar[int]
    rows: Tensor
    found: bytes
    def __init__(self, rows: _Optional[_Union[Tensor, _Mapping]] = ..., found: _Optional[bytes] = ...) -> None: ...

class ReadReply(_message.Message):
    __slots__ = ("version", "results")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    version: int
    results: _containers.RepeatedCompositeFieldContainer[ReadResult]
    def __init__(self, version: _Optional[int] = ..., results: _Optional[_Iterable[_Union[ReadResult, _Mapping]]] = ...) -> None: ...

class WriteRequest(_message.Message):
    __slots__ = ("ops", "write_id", "retry", "digest")
    OPS_FIELD_NUMBER: _ClassVar[int]
    WRITE_ID_FIELD_NUMBER: _ClassVar[int]
    RETRY_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    ops: _containers.RepeatedCompositeFieldContainer[WriteOp]
    write_id: str
    retry: Retry
    digest: int
    def __init__(self, ops: _Optional[_Iterable[_Union[WriteOp, _Mapping]]] = ..., write_id: _Optional[str] = ..., retry: _Optional[_Union[Retry, _Mapping]] = ..., digest: _Optional[int] = ...) -> None: ...

class Retry(_message.Message):
    __slots__ = ("epoch", "age", "version")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    AGE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    age: float
    version: int
    def __init__(self, epoch: _Optional[int] = ..., age: _Optional[float] = ..., version: _Optional[int] = ...) -> None: ...

class WriteReply(_message.Message):
    __slots__ = ("version",)
    VERSION_FIELD_NUMBER: _ClassVar[int]
    version: int
    def __init__(self, version: _Optional[int] = ...) -> None: ...

class StreamRequest(_message.Message):
    __slots__ = ("id", "timeout", "read", "write", "run_model")
    ID_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    READ_FIELD_NUMBER: _ClassVar[int]
    WRITE_FIELD_NUMBER: _ClassVar[int]
    RUN_MODEL_FIELD_NUMBER: _ClassVar[int]
    id: int
    timeout: float
    read: ReadRequest
    write: WriteRequest
    run_model: RunModelRequest
    def __init__(self, id: _Optional[int] = ..., timeout: _Optional[float] = ..., read: _Optional[_Union[ReadRequest, _Mapping]] = ..., write: _Optional[_Union[WriteRequest, _Mapping]] = ..., run_model: _Optional[_Union[RunModelRequest, _Mapping]] = ...) -> None: ...

class StreamReply(_message.Message):
    __slots__ = ("id", "error", "read", "write", "run_model")
    ID_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    READ_FIELD_NUMBER: _ClassVar[int]
    WRITE_FIELD_NUMBER: _ClassVar[int]
    RUN_MODEL_FIELD_NUMBER: _ClassVar[int]
    id: int
    error: Error
    read: ReadReply
    write: WriteReply
    run_model: RunModelReply
    def __init__(self, id: _Optional[int] = ..., error: _Optional[_Union[Error, _Mapping]] = ..., read: _Optional[_Union[ReadReply, _Mapping]] = ..., write: _Optional[_Union[WriteReply, _Mapping]] = ..., run_model: _Optional[_Union[RunModelReply, _Mapping]] = ...) -> None: ...

class Error(_message.Message):
    __slots__ = ("name", "message", "code", "reason", "table", "op", "position", "count", "version", "advice")
    NAME_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    ADVICE_FIELD_NUMBER: _ClassVar[int]
    name: str
    message: str
    code: int
    reason: str
    table: str
    op: int
    position: int
    count: int
    version: int
    advice: str
    def __init__(self, name: _Optional[str] = ..., message: _Optional[str] = ..., code: _Optional[int] = ..., reason: _Optional[str] = ..., table: _Optional[str] = ..., op: _Optional[int] = ..., position: _Optional[int] = ..., count: _Optional[int] = ..., version: _Optional[int] = ..., advice: _Optional[str] = ...) -> None: ...

class Attribute(_message.Message):
    __slots__ = ("integer", "number", "text", "integers")
    class Integers(_message.Message):
        __slots__ = ("values",)
        VALUES_FIELD_NUMBER: _ClassVar[int]
        values: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, values: _Optional[_Iterable[int]] = ...) -> None: ...
    INTEGER_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    INTEGERS_FIELD_NUMBER: _ClassVar[int]
    integer: int
    number: float
    text: str
    integers: Attribute.Integers
    def __init__(self, integer: _Optional[int] = ..., number: _Optional[float] = ..., text: _Optional[str] = ..., integers: _Optional[_Union[Attribute.Integers, _Mapping]] = ...) -> None: ...

class Operator(_message.Message):
    __slots__ = ("name", "attributes")
    class AttributesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Attribute
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Attribute, _Mapping]] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    name: str
    attributes: _containers.MessageMap[str, Attribute]
    def __init__(self, name: _Optional[str] = ..., attributes: _Optional[_Mapping[str, Attribute]] = ...) -> None: ...

class Stack(_message.Message):
    __slots__ = ("ops",)
    OPS_FIELD_NUMBER: _ClassVar[int]
    ops: _containers.RepeatedCompositeFieldContainer[ReadOp]
    def __init__(self, ops: _Optional[_Iterable[_Union[ReadOp, _Mapping]]] = ...) -> None: ...

class Input(_message.Message):
    __slots__ = ("lookup", "pool", "array", "stack", "features")
    LOOKUP_FIELD_NUMBER: _ClassVar[int]
    POOL_FIELD_NUMBER: _ClassVar[int]
    ARRAY_FIELD_NUMBER: _ClassVar[int]
    STACK_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    lookup: Lookup
    pool: Pool
    array: Tensor
    stack: Stack
    features: Features
    def __init__(self, lookup: _Optional[_Union[Lookup, _Mapping]] = ..., pool: _Optional[_Union[Pool, _Mapping]] = ..., array: _Optional[_Union[Tensor, _Mapping]] = ..., stack: _Optional[_Union[Stack, _Mapping]] = ..., features: _Optional[_Union[Features, _Mapping]] = ...) -> None: ...

class ComputeRequest(_message.Message):
    __slots__ = ("op", "inputs")
    OP_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    op: Operator
    inputs: _containers.RepeatedCompositeFieldContainer[Input]
    def __init__(self, op: _Optional[_Union[Operator, _Mapping]] = ..., inputs: _Optional[_Iterable[_Union[Input, _Mapping]]] = ...) -> None: ...

class ComputeReply(_message.Message):
    __slots__ = ("version", "outputs")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    version: int
    outputs: _containers.RepeatedCompositeFieldContainer[Tensor]
    def __init__(self, version: _Optional[int] = ..., outputs: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ...) -> None: ...

class RunModelRequest(_message.Message):
    __slots__ = ("model", "inputs")
    class InputsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Input
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Input, _Mapping]] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    model: str
    inputs: _containers.MessageMap[str, Input]
    def __init__(self, model: _Optional[str] = ..., inputs: _Optional[_Mapping[str, Input]] = ...) -> None: ...

class RunModelReply(_message.Message):
    __slots__ = ("version", "outputs", "names")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    version: int
    outputs: _containers.RepeatedCompositeFieldContainer[Tensor]
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, version: _Optional[int] = ..., outputs: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., names: _Optional[_Iterable[str]] = ...) -> None: ...

class SearchRequest(_message.Message):
    __slots__ = ("table", "queries", "k", "metric", "exclude", "exclude_lengths", "stamp")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    QUERIES_FIELD_NUMBER: _ClassVar[int]
    K_FIELD_NUMBER: _ClassVar[int]
    METRIC_FIELD_NUMBER: _ClassVar[int]
    EXCLUDE_FIELD_NUMBER: _ClassVar[int]
    EXCLUDE_LENGTHS_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    table: str
    queries: Input
    k: int
    metric: Metric
    exclude: Tensor
    exclude_lengths: Tensor
    stamp: int
    def __init__(self, table: _Optional[str] = ..., queries: _Optional[_Union[Input, _Mapping]] = ..., k: _Optional[int] = ..., metric: _Optional[_Union[Metric, str]] = ..., exclude: _Optional[_Union[Tensor, _Mapping]] = ..., exclude_lengths: _Optional[_Union[Tensor, _Mapping]] = ..., stamp: _Optional[int] = ...) -> None: ...

class SearchReply(_message.Message):
    __slots__ = ("version", "keys", "scores", "counts")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    version: int
    keys: Tensor
    scores: Tensor
    counts: Tensor
    def __init__(self, version: _Optional[int] = ..., keys: _Optional[_Union[Tensor, _Mapping]] = ..., scores: _Optional[_Union[Tensor, _Mapping]] = ..., counts: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

class ScanRequest(_message.Message):
    __slots__ = ("table", "state")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    table: str
    state: bool
    def __init__(self, table: _Optional[str] = ..., state: _Optional[bool] = ...) -> None: ...

class ScanReply(_message.Message):
    __slots__ = ("version", "num_rows", "rows", "keys", "state", "settings", "steps", "stamp")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    NUM_ROWS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    version: int
    num_rows: int
    rows: Tensor
    keys: Tensor
    state: Tensor
    settings: TableSettings
    steps: int
    stamp: int
    def __init__(self, version: _Optional[int] = ..., num_rows: _Optional[int] = ..., rows: _Optional[_Union[Tensor, _Mapping]] = ..., keys: _Optional[_Union[Tensor, _Mapping]] = ..., state: _Optional[_Union[Tensor, _Mapping]] = ..., settings: _Optional[_Union[TableSettings, _Mapping]] = ..., steps: _Optional[int] = ..., stamp: _Optional[int] = ...) -> None: ...

class LoadRequest(_message.Message):
    __slots__ = ("release", "begin", "rows", "end", "discard", "commit", "begin_model", "model_data", "switch_id", "rollback", "force")
    class Begin(_message.Message):
        __slots__ = ("table", "settings", "size", "replace", "steps", "state")
        TABLE_FIELD_NUMBER: _ClassVar[int]
        SETTINGS_FIELD_NUMBER: _ClassVar[int]
        SIZE_FIELD_NUMBER: _ClassVar[int]
        REPLACE_FIELD_NUMBER: _ClassVar[int]
        STEPS_FIELD_NUMBER: _ClassVar[int]
        STATE_FIELD_NUMBER: _ClassVar[int]
        table: str
        settings: TableSettings
        size: int
        replace: bool
        steps: int
        state: bool
        def __init__(self, table: _Optional[str] = ..., settings: _Optional[_Union[TableSettings, _Mapping]] = ..., size: _Optional[int] = ..., replace: _Optional[bool] = ..., steps: _Optional[int] = ..., state: _Optional[bool] = ...) -> None: ...
    class Rows(_message.Message):
        __slots__ = ("keys", "rows", "state")
        KEYS_FIELD_NUMBER: _ClassVar[int]
        ROWS_FIELD_NUMBER: _ClassVar[int]
        STATE_FIELD_NUMBER: _ClassVar[int]
        keys: Tensor
        rows: Tensor
        state: Tensor
        def __init__(self, keys: _Optional[_Union[Tensor, _Mapping]] = ..., rows: _Optional[_Union[Tensor, _Mapping]] = ..., state: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...
    class BeginModel(_message.Message):
        __slots__ = ("model", "size", "dtype", "replace")
        MODEL_FIELD_NUMBER: _ClassVar[int]
        SIZE_FIELD_NUMBER: _ClassVar[int]
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        REPLACE_FIELD_NUMBER: _ClassVar[int]
        model: str
        size: int
        dtype: DType
        replace: bool
        def __init__(self, model: _Optional[str] = ..., size: _Optional[int] = ..., dtype: _Optional[_Union[DType, str]] = ..., replace: _Optional[bool] = ...) -> None: ...
    class End(_message.Message):
        __slots__ = ("rows",)
        ROWS_FIELD_NUMBER: _ClassVar[int]
        rows: int
        def __init__(self, rows: _Optional[int] = ...) -> None: ...
    class Discard(_message.Message):
        __slots__ = ()
        def __init__(self) -> None: ...
    class Commit(_message.Message):
        __slots__ = ("ticket",)
        TICKET_FIELD_NUMBER: _ClassVar[int]
        ticket: bytes
        def __init__(self, ticket: _Optional[bytes] = ...) -> None: ...
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    BEGIN_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    DISCARD_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    BEGIN_MODEL_FIELD_NUMBER: _ClassVar[int]
    MODEL_DATA_FIELD_NUMBER: _ClassVar[int]
    SWITCH_ID_FIELD_NUMBER: _ClassVar[int]
    ROLLBACK_FIELD_NUMBER: _ClassVar[int]
    FORCE_FIELD_NUMBER: _ClassVar[int]
    release: str
    begin: LoadRequest.Begin
    rows: LoadRequest.Rows
    end: LoadRequest.End
    discard: LoadRequest.Discard
    commit: LoadRequest.Commit
    begin_model: LoadRequest.BeginModel
    model_data: bytes
    switch_id: int
    rollback: str
    force: bool
    def __init__(self, release: _Optional[str] = ..., begin: _Optional[_Union[LoadRequest.Begin, _Mapping]] = ..., rows: _Optional[_Union[LoadRequest.Rows, _Mapping]] = ..., end: _Optional[_Union[LoadRequest.End, _Mapping]] = ..., discard: _Optional[_Union[LoadRequest.Discard, _Mapping]] = ..., commit: _Optional[_Union[LoadRequest.Commit, _Mapping]] = ..., begin_model: _Optional[_Union[LoadRequest.BeginModel, _Mapping]] = ..., model_data: _Optional[bytes] = ..., switch_id: _Optional[int] = ..., rollback: _Optional[str] = ..., force: _Optional[bool] = ...) -> None: ...

class LoadReply(_message.Message):
    __slots__ = ("error", "repeats", "table", "model", "version")
    ERROR_FIELD_NUMBER: _ClassVar[int]
    REPEATS_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    error: Error
    repeats: int
    table: TableInfo
    model: ModelInfo
    version: int
    def __init__(self, error: _Optional[_Union[Error, _Mapping]] = ..., repeats: _Optional[int] = ..., table: _Optional[_Union[TableInfo, _Mapping]] = ..., model: _Optional[_Union[ModelInfo, _Mapping]] = ..., version: _Optional[int] = ...) -> None: ...

class Release(_message.Message):
    __slots__ = ("name", "version", "time", "tables", "models", "rolled_back_at")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    ROLLED_BACK_AT_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: int
    time: float
    tables: _containers.RepeatedScalarFieldContainer[str]
    models: _containers.RepeatedScalarFieldContainer[str]
    rolled_back_at: int
    def __init__(self, name: _Optional[str] = ..., version: _Optional[int] = ..., time: _Optional[float] = ..., tables: _Optional[_Iterable[str]] = ..., models: _Optional[_Iterable[str]] = ..., rolled_back_at: _Optional[int] = ...) -> None: ...

class ListReleasesRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Releases(_message.Message):
    __slots__ = ("releases",)
    RELEASES_FIELD_NUMBER: _ClassVar[int]
    releases: _containers.RepeatedCompositeFieldContainer[Release]
    def __init__(self, releases: _Optional[_Iterable[_Union[Release, _Mapping]]] = ...) -> None: ...

class RollbackRequest(_message.Message):
    __slots__ = ("release", "force")
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    FORCE_FIELD_NUMBER: _ClassVar[int]
    release: str
    force: bool
    def __init__(self, release: _Optional[str] = ..., force: _Optional[bool] = ...) -> None: ...

class RollbackReply(_message.Message):
    __slots__ = ("version",)
    VERSION_FIELD_NUMBER: _ClassVar[int]
    version: int
    def __init__(self, version: _Optional[int] = ...) -> None: ...

class SnapshotRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SnapshotReply(_message.Message):
    __slots__ = ("version",)
    VERSION_FIELD_NUMBER: _ClassVar[int]
    version: int
    def __init__(self, version: _Optional[int] = ...) -> None: ...

class Init(_message.Message):
    __slots__ = ("zeros", "normal", "uniform")
    class Zeros(_message.Message):
        __slots__ = ()
        def __init__(self) -> None: ...
    class Normal(_message.Message):
        __slots__ = ("std", "seed")
        STD_FIELD_NUMBER: _ClassVar[int]
        SEED_FIELD_NUMBER: _ClassVar[int]
        std: float
        seed: int
        def __init__(self, std: _Optional[float] = ..., seed: _Optional[int] = ...) -> None: ...
    class Uniform(_message.Message):
        __slots__ = ("low", "high", "seed")
        LOW_FIELD_NUMBER: _ClassVar[int]
        HIGH_FIELD_NUMBER: _ClassVar[int]
        SEED_FIELD_NUMBER: _ClassVar[int]
        low: float
        high: float
        seed: int
        def __init__(self, low: _Optional[float] = ..., high: _Optional[float] = ..., seed: _Optional[int] = ...) -> None: ...
    ZEROS_FIELD_NUMBER: _ClassVar[int]
    NORMAL_FIELD_NUMBER: _ClassVar[int]
    UNIFORM_FIELD_NUMBER: _ClassVar[int]
    zeros: Init.Zeros
    normal: Init.Normal
    uniform: Init.Uniform
    def __init__(self, zeros: _Optional[_Union[Init.Zeros, _Mapping]] = ..., normal: _Optional[_Union[Init.Normal, _Mapping]] = ..., uniform: _Optional[_Union[Init.Uniform, _Mapping]] = ...) -> None: ...

class Optimizer(_message.Message):
    __slots__ = ("sgd", "adagrad", "rowwise_adagrad", "adam")
    class Sgd(_message.Message):
        __slots__ = ("lr", "weight_decay")
        LR_FIELD_NUMBER: _ClassVar[int]
        WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
        lr: float
        weight_decay: float
        def __init__(self, lr: _Optional[float] = ..., weight_decay: _Optional[float] = ...) -> None: ...
    class Adagrad(_message.Message):
        __slots__ = ("lr", "lr_decay", "initial_accumulator_value", "eps", "weight_decay")
        LR_FIELD_NUMBER: _ClassVar[int]
        LR_DECAY_FIELD_NUMBER: _ClassVar[int]
        INITIAL_ACCUMULATOR_VALUE_FIELD_NUMBER: _ClassVar[int]
        EPS_FIELD_NUMBER: _ClassVar[int]
        WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
        lr: float
        lr_decay: float
        initial_accumulator_value: float
        eps: float
        weight_decay: float
        def __init__(self, lr: _Optional[float] = ..., lr_decay: _Optional[float] = ..., initial_accumulator_value: _Optional[float] = ..., eps: _Optional[float] = ..., weight_decay: _Optional[float] = ...) -> None: ...
    class Adam(_message.Message):
        __slots__ = ("lr", "betas", "eps", "weight_decay")
        LR_FIELD_NUMBER: _ClassVar[int]
        BETAS_FIELD_NUMBER: _ClassVar[int]
        EPS_FIELD_NUMBER: _ClassVar[int]
        WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
        lr: float
        betas: _containers.RepeatedScalarFieldContainer[float]
        eps: float
        weight_decay: float
        def __init__(self, lr: _Optional[float] = ..., betas: _Optional[_Iterable[float]] = ..., eps: _Optional[float] = ..., weight_decay: _Optional[float] = ...) -> None: ...
    SGD_FIELD_NUMBER: _ClassVar[int]
    ADAGRAD_FIELD_NUMBER: _ClassVar[int]
    ROWWISE_ADAGRAD_FIELD_NUMBER: _ClassVar[int]
    ADAM_FIELD_NUMBER: _ClassVar[int]
    sgd: Optimizer.Sgd
    adagrad: Optimizer.Adagrad
    rowwise_adagrad: Optimizer.Adagrad
    adam: Optimizer.Adam
    def __init__(self, sgd: _Optional[_Union[Optimizer.Sgd, _Mapping]] = ..., adagrad: _Optional[_Union[Optimizer.Adagrad, _Mapping]] = ..., rowwise_adagrad: _Optional[_Union[Optimizer.Adagrad, _Mapping]] = ..., adam: _Optional[_Union[Optimizer.Adam, _Mapping]] = ...) -> None: ...

class TableSettings(_message.Message):
    __slots__ = ("dim", "num_rows", "dtype", "init", "optimizer", "key_type", "placement", "cache_bytes")
    DIM_FIELD_NUMBER: _ClassVar[int]
    NUM_ROWS_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    INIT_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    KEY_TYPE_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    CACHE_BYTES_FIELD_NUMBER: _ClassVar[int]
    dim: int
    num_rows: int
    dtype: DType
    init: Init
    optimizer: Optimizer
    key_type: DType
    placement: Placement
    cache_bytes: int
    def __init__(self, dim: _Optional[int] = ..., num_rows: _Optional[int] = ..., dtype: _Optional[_Union[DType, str]] = ..., init: _Optional[_Union[Init, _Mapping]] = ..., optimizer: _Optional[_Union[Optimizer, _Mapping]] = ..., key_type: _Optional[_Union[DType, str]] = ..., placement: _Optional[_Union[Placement, str]] = ..., cache_bytes: _Optional[int] = ...) -> None: ...

class TableInfo(_message.Message):
    __slots__ = ("name", "settings", "size", "steps", "row_bytes", "state_bytes", "index_bytes", "device_bytes", "host_bytes", "stamp", "unwritten")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    ROW_BYTES_FIELD_NUMBER: _ClassVar[int]
    STATE_BYTES_FIELD_NUMBER: _ClassVar[int]
    INDEX_BYTES_FIELD_NUMBER: _ClassVar[int]
    DEVICE_BYTES_FIELD_NUMBER: _ClassVar[int]
    HOST_BYTES_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    UNWRITTEN_FIELD_NUMBER: _ClassVar[int]
    name: str
    settings: TableSettings
    size: int
    steps: int
    row_bytes: int
    state_bytes: int
    index_bytes: int
    device_bytes: int
    host_bytes: int
    stamp: int
    unwritten: bool
    def __init__(self, name: _Optional[str] = ..., settings: _Optional[_Union[TableSettings, _Mapping]] = ..., size: _Optional[int] = ..., steps: _Optional[int] = ..., row_bytes: _Optional[int] = ..., state_bytes: _Optional[int] = ..., index_bytes: _Optional[int] = ..., device_bytes: _Optional[int] = ..., host_bytes: _Optional[int] = ..., stamp: _Optional[int] = ..., unwritten: _Optional[bool] = ...) -> None: ...

class CreateTableRequest(_message.Message):
    __slots__ = ("name", "settings", "exist_ok", "stamp")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    EXIST_OK_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    name: str
    settings: TableSettings
    exist_ok: bool
    stamp: int
    def __init__(self, name: _Optional[str] = ..., settings: _Optional[_Union[TableSettings, _Mapping]] = ..., exist_ok: _Optional[bool] = ..., stamp: _Optional[int] = ...) -> None: ...

class DropTableRequest(_message.Message):
    __slots__ = ("name", "stamp")
    NAME_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    name: str
    stamp: int
    def __init__(self, name: _Optional[str] = ..., stamp: _Optional[int] = ...) -> None: ...

class DropTableReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetTableRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class ModelInfo(_message.Message):
    __slots__ = ("name", "inputs", "outputs", "dtype", "ops", "device_bytes")
    class Axis(_message.Message):
        __slots__ = ("extent", "name")
        EXTENT_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        extent: int
        name: str
        def __init__(self, extent: _Optional[int] = ..., name: _Optional[str] = ...) -> None: ...
    class Port(_message.Message):
        __slots__ = ("name", "dtype", "shape", "any_shape")
        NAME_FIELD_NUMBER: _ClassVar[int]
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        ANY_SHAPE_FIELD_NUMBER: _ClassVar[int]
        name: str
        dtype: DType
        shape: _containers.RepeatedCompositeFieldContainer[ModelInfo.Axis]
        any_shape: bool
        def __init__(self, name: _Optional[str] = ..., dtype: _Optional[_Union[DType, str]] = ..., shape: _Optional[_Iterable[_Union[ModelInfo.Axis, _Mapping]]] = ..., any_shape: _Optional[bool] = ...) -> None: ...
    class OpsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    OPS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_BYTES_FIELD_NUMBER: _ClassVar[int]
    name: str
    inputs: _containers.RepeatedCompositeFieldContainer[ModelInfo.Port]
    outputs: _containers.RepeatedCompositeFieldContainer[ModelInfo.Port]
    dtype: DType
    ops: _containers.ScalarMap[str, int]
    device_bytes: int
    def __init__(self, name: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[ModelInfo.Port, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[ModelInfo.Port, _Mapping]]] = ..., dtype: _Optional[_Union[DType, str]] = ..., ops: _Optional[_Mapping[str, int]] = ..., device_bytes: _Optional[int] = ...) -> None: ...

class DropModelRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class DropModelReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetModelRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class GetStatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Status(_message.Message):
    __slots__ = ("server_version", "device", "device_name", "memory_total_bytes", "memory_free_bytes", "version", "uptime_seconds", "max_message_bytes", "tables", "epoch", "matmul", "convolution", "durability", "snapshot_time", "log_bytes", "release", "models")
    SERVER_VERSION_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_NAME_FIELD_NUMBER: _ClassVar[int]
    MEMORY_TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FREE_BYTES_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    UPTIME_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MAX_MESSAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    MATMUL_FIELD_NUMBER: _ClassVar[int]
    CONVOLUTION_FIELD_NUMBER: _ClassVar[int]
    DURABILITY_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_TIME_FIELD_NUMBER: _ClassVar[int]
    LOG_BYTES_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    server_version: str
    device: str
    device_name: str
    memory_total_bytes: int
    memory_free_bytes: int
    version: int
    uptime_seconds: float
    max_message_bytes: int
    tables: _containers.RepeatedCompositeFieldContainer[TableInfo]
    epoch: int
    matmul: str
    convolution: str
    durability: str
    snapshot_time: float
    log_bytes: int
    release: str
    models: _containers.RepeatedCompositeFieldContainer[ModelInfo]
    def __init__(self, server_version: _Optional[str] = ..., device: _Optional[str] = ..., device_name: _Optional[str] = ..., memory_total_bytes: _Optional[int] = ..., memory_free_bytes: _Optional[int] = ..., version: _Optional[int] = ..., uptime_seconds: _Optional[float] = ..., max_message_bytes: _Optional[int] = ..., tables: _Optional[_Iterable[_Union[TableInfo, _Mapping]]] = ..., epoch: _Optional[int] = ..., matmul: _Optional[str] = ..., convolution: _Optional[str] = ..., durability: _Optional[str] = ..., snapshot_time: _Optional[float] = ..., log_bytes: _Optional[int] = ..., release: _Optional[str] = ..., models: _Optional[_Iterable[_Union[ModelInfo, _Mapping]]] = ...) -> None: ...

class GetMetricsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Metrics(_message.Message):
    __slots__ = ("text",)
    TEXT_FIELD_NUMBER: _ClassVar[int]
    text: str
    def __init__(self, text: _Optional[str] = ...) -> None: ...

class GetShardRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Shard(_message.Message):
    __slots__ = ("index", "count", "cluster", "epoch", "max_message_bytes", "staged", "switched")
    class Switched(_message.Message):
        __slots__ = ("ticket", "version")
        TICKET_FIELD_NUMBER: _ClassVar[int]
        VERSION_FIELD_NUMBER: _ClassVar[int]
        ticket: bytes
        version: int
        def __init__(self, ticket: _Optional[bytes] = ..., version: _Optional[int] = ...) -> None: ...
    INDEX_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    MAX_MESSAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    STAGED_FIELD_NUMBER: _ClassVar[int]
    SWITCHED_FIELD_NUMBER: _ClassVar[int]
    index: int
    count: int
    cluster: str
    epoch: int
    max_message_bytes: int
    staged: _containers.RepeatedScalarFieldContainer[int]
    switched: _containers.RepeatedCompositeFieldContainer[Shard.Switched]
    def __init__(self, index: _Optional[int] = ..., count: _Optional[int] = ..., cluster: _Optional[str] = ..., epoch: _Optional[int] = ..., max_message_bytes: _Optional[int] = ..., staged: _Optional[_Iterable[int]] = ..., switched: _Optional[_Iterable[_Union[Shard.Switched, _Mapping]]] = ...) -> None: ...

class NameClusterRequest(_message.Message):
    __slots__ = ("cluster",)
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    cluster: str
    def __init__(self, cluster: _Optional[str] = ...) -> None: ...

class CheckReply(_message.Message):
    __slots__ = ("digest", "applied")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    APPLIED_FIELD_NUMBER: _ClassVar[int]
    digest: int
    applied: bool
    def __init__(self, digest: _Optional[int] = ..., applied: _Optional[bool] = ...) -> None: ...

class FinishSwitchesRequest(_message.Message):
    __slots__ = ("tickets",)
    TICKETS_FIELD_NUMBER: _ClassVar[int]
    tickets: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, tickets: _Optional[_Iterable[bytes]] = ...) -> None: ...

class DropSwitchesRequest(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ids: _Optional[_Iterable[int]] = ...) -> None: ...
