"""This module defines the dashboard's main panels, and the order of its sections."""

from .grafana import Json, Line, graph, stat
from .model_panels import MODELS
from .promql import DURATION, LONG_OPS, defined, mean, quantile, rate, total
from .shard_panels import SHARDS
from .storage_panels import DISK, LOADS

JOB = '{job="hotrows"}'
OPS = {"read": "lookup|pool|read", "write": "put|update|delete|write"}
READS = f'{DURATION}_count{{op=~"{OPS["read"]}"}}'
LANE_READS = rate('hotrows_lane_reads_total{result="answered"}')
STAGES = {
    "queue": "hotrows_queue_wait_seconds",
    "GPU": "hotrows_gpu_seconds",
    "wire: sending": "hotrows_send_seconds",
}

IDLE = "No requests"
SILENT = "No answer from the server"
NO_TABLES = "No tables"
NO_DENSE = "No dense ops"
NO_GPU = "No GPU, or NVML does not answer"


def latency(name: str, q: float) -> Json:
    return graph(
        f"{name} by op",
        "The time from a request's arrival until its reply is ready to send. It excludes network "
        "time. Loads, snapshots and rollbacks have a separate panel.",
        "s",
        {"{{op}}": quantile(q, DURATION, "op", f'{{op!~"{LONG_OPS}"}}')},
        empty=IDLE,
    )


def breakdown(kind: str) -> Json:
    queue, gpu, send = (mean(histogram, f'{{kind="{kind}"}}') for histogram in STAGES.values())
    whole = mean(DURATION, f'{{op=~"{OPS[kind]}"}}')
    parts, rest = dict(zip(STAGES, [queue, gpu, send], strict=True)), f"{whole} - {queue} - {gpu}"
    about = (
        "The mean time of each stage. GPU is the mean time of a batch, even on the CPU backend. "
        "Decoding and encoding is an estimate: it is the request's time minus the other stages. "
        "Slow sending means large replies, a slow network or a slow client."
    )
    unless = ""
    if kind == "write":
        parts["log"] = mean("hotrows_log_flush_seconds", '{durability="sync"}')
        rest += f" - ({defined(parts['log'])} or vector(0))"
        about += " The panel is blank during a load or a recovery, whose rows use the same stages."
        loading = rate(f'{DURATION}_count{{op="load"}}')
        recovering = "max_over_time(hotrows_recovering[$__rate_interval])"
        unless = f" unless on () ({loading} > 0 or {recovering} > 0)"
    parts["wire: decoding, encoding"] = f"clamp_min({rest}, 0)"
    return graph(
        f"The mean {kind}",
        about,
        "s",
        {name: defined(part) + unless for name, part in parts.items()},
        empty=f"No {kind}s",
        stacked=True,
    )


UP: list[Line] = [
    [
        stat(
            "Server",
            "Whether the server answers Prometheus, and whether its device is responding.",
            "none",
            "4 * (hotrows_stopping == 1) or 3 * (hotrows_recovering == 1) "
            f"or up{JOB} + hotrows_healthy or up{JOB}",
            colors={None: "red", 1: "orange", 2: "green", 3: "blue"},
            words=["Down", "Unhealthy", "Up", "Recovering", "Stopping"],
            each=True,
        ),
        stat(
            "Alerts",
            "The alerts that are firing. Prometheus's alerts page says what to do about each "
            "alert.",
            "none",
            'count by (alertname) (ALERTS{alertname=~"Hotrows.+", alertstate="firing"}) '
            'or on () label_replace(vector(0), "alertname", "None", "", "")',
            colors={None: "green", 1: "red"},
            name="{{alertname}}",
        ),
        stat(
            "Running for",
            "The time since the server's process started. With several servers, this shows the "
            "most recently started.",
            "s",
            f"time() - max(process_start_time_seconds{JOB})",
        ),
        stat(
            "Release and device",
            "The version of hotrows, and the device that it runs on.",
            "none",
            "group by (version, device, device_name) (hotrows_info)",
            name="{{version}} on {{device}}, {{device_name}}",
        ),
    ],
    [
        graph(
            "Errors",
            "Failed requests per second, by error. Cancelled means that the caller gave up or "
            "disconnected.",
            "reqps",
            {"{{error}}": rate('hotrows_errors_total{error!="Denied"}', "error") + " > 0"},
            empty="No errors counted",
        ),
        graph(
            "Denied, cut off, repeated",
            "Calls that were denied access, clients that the server disconnected, and writes that "
            "were sent again after they had been applied.",
            "ops",
            {
                "denied": rate('hotrows_errors_total{error="Denied"}'),
                "cut off: {{reason}}": rate("hotrows_disconnects_total", "reason"),
                "repeated writes": rate("hotrows_repeated_writes_total"),
            },
            empty=SILENT,
        ),
    ],
]

BUSY: list[Line] = [
    [
        graph(
            "Requests",
            "Requests per second by op, including requests that failed.",
            "reqps",
            {"{{op}}": rate(f"{DURATION}_count", "op") + " > 0"},
            empty=IDLE,
        ),
        graph(
            "Rows",
            "Ids read or written per second, by table and op.",
            "rowsps",
            {"{{table}} {{op}}": rate("hotrows_rows_total", "table, op") + " > 0"},
            empty=IDLE,
        ),
    ],
    [
        graph(
            "Limits in use",
            "How much of each limit is in use. At 100%, the server rejects further requests or "
            "calls. The values are sampled, so a short burst may not appear. With several "
            "servers, this shows the highest value.",
            "percentunit",
            {
                "queued requests": "max(hotrows_queue_requests / hotrows_queue_limit_requests)",
                "queued bytes": "max(hotrows_queue_bytes / hotrows_queue_limit_bytes)",
                "open calls": "max(hotrows_streams / hotrows_streams_limit)",
            },
            empty=SILENT,
        ),
        graph(
            "CPU",
            "The CPU use of the server's process, excluding its workers. 100% is one core.",
            "percentunit",
            {"{{instance}}": rate(f"process_cpu_seconds_total{JOB}", "instance")},
            empty=SILENT,
        ),
    ],
]

WAYS: Line = [
    graph(
        "Reads by lane and by gRPC",
        "A lane is a raw socket that the SDK uses to bypass gRPC. If the SDK's reads arrive by "
        "gRPC, db.transport says why.",
        "reqps",
        {
            "lane": LANE_READS,
            "gRPC": f"clamp_min({rate(READS)} - {LANE_READS}, 0)",
        },
        empty=SILENT,
    ),
    graph(
        "Requests by lane",
        "The requests of each kind that arrive by lane. The others arrive by gRPC.",
        "reqps",
        {"{{op}}": rate("hotrows_lane_requests_total", "op")},
        empty=SILENT,
    ),
    graph(
        "Staging memory",
        "The host memory that holds requests and replies, or is kept for later ones. With a GPU, "
        "this memory is pinned.",
        "bytes",
        {"{{instance}}": total("hotrows_staging_bytes", "instance")},
        empty=SILENT,
    ),
]

CONNECTIONS: Line = [
    graph(
        "Lanes",
        "The number of lanes that clients have open. A client opens one lane for each concurrent "
        "call, and up to eight for a large message.",
        "short",
        {"open": total("hotrows_lanes")},
        empty=SILENT,
    ),
    graph(
        "Workers",
        "The worker processes that accept gRPC calls. The server replaces a worker that dies, and "
        "logs the cause.",
        "short",
        {
            "up": total("hotrows_workers"),
            "died in the last hour": total("increase(hotrows_worker_deaths_total[1h])"),
        },
        empty=SILENT,
    ),
]

SLOW_REQUESTS = graph(
    "Slow requests",
    "Requests per second that took longer than --slow-request-seconds. The server's log shows "
    "their clients, tables and sizes, and where their time went.",
    "reqps",
    {"{{op}}": rate("hotrows_slow_requests_total", "op") + " > 0"},
    empty="No slow requests",
)

TIME: Line = [
    breakdown("read"),
    breakdown("write"),
    graph(
        "p99 by stage",
        "The p99 of each stage, measured separately. The stages do not add up to the p99 of a "
        "whole request.",
        "s",
        {f"{{{{kind}}}} {name}": quantile(0.99, of, "kind") for name, of in STAGES.items()},
        empty=IDLE,
    ),
]

BATCHES: Line = [
    graph(
        "Requests a batch",
        "The number of requests in each batch. All queued requests run together, so batches grow "
        "with the load.",
        "short",
        {
            "{{kind}} mean": defined(mean("hotrows_batch_requests", by="kind")),
            "{{kind}} p99": quantile(0.99, "hotrows_batch_requests", "kind"),
        },
        empty=IDLE,
    ),
    graph(
        "Batches",
        "Batches launched on the device per second.",
        "ops",
        {"{{kind}}": rate("hotrows_batch_requests_count", "kind")},
        empty=SILENT,
    ),
]

MISSES: Line = [
    graph(
        "Absent keys",
        "The fraction of the ids read that were not in their table.",
        "percentunit",
        {
            "{{table}}": defined(
                rate("hotrows_absent_keys_total", "table")
                + " / "
                + rate('hotrows_rows_total{op=~"lookup|pool"}', "table")
            )
        },
        empty="No reads",
    ),
    graph(
        "Cache hit rate",
        "The fraction of a host table's reads that were served from its cache on the device. A "
        "larger cache_bytes raises it.",
        "percentunit",
        {
            "{{table}}": defined(
                rate('hotrows_cache_reads_total{result="hit"}', "table")
                + " / "
                + rate("hotrows_cache_reads_total", "table")
            )
        },
        empty="No reads of a host table",
    ),
    graph(
        "Saturated steps",
        "Optimizer steps in which a number overflowed, as when training diverges.",
        "ops",
        {"{{table}}": rate("hotrows_saturated_steps_total", "table")},
        empty="No tables",
    ),
]

MEMORY: list[Line] = [
    [
        graph(
            f"Tables on the {placement}",
            f"The memory of each table, by part: {parts}.",
            "bytes",
            {
                "{{table}} {{part}}": total(
                    f'hotrows_table_memory_bytes{{placement="{placement}"}} > 0', "table, part"
                )
            },
            empty=f"No table has memory on the {placement}",
            stacked=True,
        )
        for placement, parts in {
            "device": "rows, optimizer state, index and cache",
            "host": "rows, optimizer state and the text of string keys",
        }.items()
    ],
    [
        graph(
            "Device memory",
            "The device memory that the server may use, limited by --memory, and how much of it "
            "is free.",
            "bytes",
            {
                "{{instance}} free": "hotrows_device_memory_free_bytes",
                "{{instance}} total": "hotrows_device_memory_total_bytes",
            },
            empty=SILENT,
        ),
        graph(
            "The server's process",
            "The resident host memory of the server's process.",
            "bytes",
            {"{{instance}}": f"process_resident_memory_bytes{JOB}"},
            empty=SILENT,
        ),
        graph(
            "Rows held",
            "The number of rows in each table.",
            "short",
            {"{{table}}": total("hotrows_table_rows", "table")},
            empty=NO_TABLES,
        ),
    ],
]

GPU: list[Line] = [
    [
        graph(
            "GPU use",
            "The fraction of the time during which a kernel from any process was running.",
            "percentunit",
            {"{{instance}}": "hotrows_gpu_utilization_ratio"},
            empty=NO_GPU,
        ),
        graph(
            "GPU temperature",
            "A GPU slows down when it gets too hot. nvidia-smi -q shows the threshold.",
            "celsius",
            {"{{instance}}": "hotrows_gpu_temperature_celsius"},
            empty=NO_GPU,
        ),
    ],
    [
        graph(
            "GPU power",
            "The power draw of the whole GPU.",
            "watt",
            {"{{instance}}": "hotrows_gpu_power_watts"},
            empty=NO_GPU,
        ),
        graph(
            "GPU memory in use",
            "The memory in use on the whole GPU, including that of other processes.",
            "bytes",
            {"{{instance}}": "hotrows_gpu_memory_used_bytes"},
            empty=NO_GPU,
        ),
        graph(
            "GPU telemetry",
            "This is 1 while NVML responds. If it is 0, the container may have lost access to its "
            "GPU; check the server's log.",
            "none",
            {"{{instance}}": "hotrows_gpu_telemetry_up"},
            empty="No GPU",
        ),
    ],
]

DENSE: list[Line] = [
    [
        graph(
            "Dense ops",
            "Dense ops run by compute per second, by ONNX name.",
            "ops",
            {"{{op}}": rate("hotrows_compute_seconds_count", "op") + " > 0"},
            empty=NO_DENSE,
        ),
        graph(
            "p99 of dense ops",
            "The time from the start of a dense op until its result is on the host. It excludes "
            "the op's time in the queue.",
            "s",
            {"{{op}}": quantile(0.99, "hotrows_compute_seconds", "op")},
            empty=NO_DENSE,
        ),
    ],
    [
        graph(
            "Dense ops waiting",
            "The number of dense ops and model runs that are waiting or running. They run one at "
            "a time.",
            "short",
            {"waiting": total("hotrows_compute_requests")},
            empty=SILENT,
        ),
        graph(
            "Dense kernels",
            "Dense kernel calls on the GPU per second. Tiled is the built-in matmul that "
            "substitutes for cuBLASLt. Direct is the built-in kernel for single-channel "
            "convolutions.",
            "ops",
            {"{{kernel}}": rate("hotrows_gpu_dense_calls_total", "kernel")},
            empty="No GPU",
        ),
    ],
]

SECTIONS: dict[str, list[Line]] = {
    "Is it up?": UP,
    "How slow?": [
        [latency("p50", 0.5), latency("p99", 0.99), latency("p99.9", 0.999)],
        [SLOW_REQUESTS],
    ],
    "How busy?": BUSY,
    "Shards": SHARDS,
    "Lanes and workers": [WAYS, CONNECTIONS],
    "Where the time goes": [TIME],
    "Batch sizes": [BATCHES],
    "Misses": [MISSES],
    "Disk": DISK,
    "Loads and releases": LOADS,
    "Dense ops": DENSE,
    "Models and search": MODELS,
    "Memory": MEMORY,
    "GPU": GPU,
}
