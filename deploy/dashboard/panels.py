"""What the dashboard shows, from the top."""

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
        "From a request's arrival until its reply is ready to send. The network is not in it. "
        "Loads, snapshots and rollbacks have a panel of their own.",
        "s",
        {"{{op}}": quantile(q, DURATION, "op", f'{{op!~"{LONG_OPS}"}}')},
        empty=IDLE,
    )


def breakdown(kind: str) -> Json:
    queue, gpu, send = (mean(histogram, f'{{kind="{kind}"}}') for histogram in STAGES.values())
    whole = mean(DURATION, f'{{op=~"{OPS[kind]}"}}')
    parts, rest = dict(zip(STAGES, [queue, gpu, send], strict=True)), f"{whole} - {queue} - {gpu}"
    about = (
        "GPU is the mean batch's time, on the CPU backend too. Decoding and encoding is what is "
        "left of the request's time, so it is an estimate. Slow sending means large replies, a "
        "slow network or a slow client."
    )
    unless = ""
    if kind == "write":
        parts["log"] = mean("hotrows_log_flush_seconds", '{durability="sync"}')
        rest += f" - ({defined(parts['log'])} or vector(0))"
        about += " Blank during a load or a recovery, whose rows pass through the same stages."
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
            "Whether it answers Prometheus, and its device answers it.",
            "none",
            "4 * (hotrows_stopping == 1) or 3 * (hotrows_recovering == 1) "
            f"or up{JOB} + hotrows_healthy or up{JOB}",
            colors={None: "red", 1: "orange", 2: "green", 3: "blue"},
            words=["Down", "Unhealthy", "Up", "Recovering", "Stopping"],
            each=True,
        ),
        stat(
            "Alerts",
            "Those that are firing. Prometheus's alerts page says what to do about each.",
            "none",
            'count by (alertname) (ALERTS{alertname=~"Hotrows.+", alertstate="firing"}) '
            'or on () label_replace(vector(0), "alertname", "None", "", "")',
            colors={None: "green", 1: "red"},
            name="{{alertname}}",
        ),
        stat(
            "Running for",
            "Since the server's process started. Of several, the last to start.",
            "s",
            f"time() - max(process_start_time_seconds{JOB})",
        ),
        stat(
            "Release and device",
            "The backend that is in use.",
            "none",
            "group by (version, device, device_name) (hotrows_info)",
            name="{{version}} on {{device}}, {{device_name}}",
        ),
    ],
    [
        graph(
            "Errors",
            "Requests that failed. Cancelled ones lost their caller.",
            "reqps",
            {"{{error}}": rate('hotrows_errors_total{error!="Denied"}', "error") + " > 0"},
            empty="No errors counted",
        ),
        graph(
            "Denied, cut off, repeated",
            "Calls that were not allowed, clients that the server disconnected, and writes that "
            "were sent again after they had applied.",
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
            "By op, failures included.",
            "reqps",
            {"{{op}}": rate(f"{DURATION}_count", "op") + " > 0"},
            empty=IDLE,
        ),
        graph(
            "Rows",
            "Ids read or written, by table and op.",
            "rowsps",
            {"{{table}} {{op}}": rate("hotrows_rows_total", "table, op") + " > 0"},
            empty=IDLE,
        ),
    ],
    [
        graph(
            "Limits in use",
            "At 100%, more are turned away. These are samples, so a short burst can pass unseen. "
            "Of several servers, the fullest.",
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
            "The server's process, without its workers. 100% is one core.",
            "percentunit",
            {"{{instance}}": rate(f"process_cpu_seconds_total{JOB}", "instance")},
            empty=SILENT,
        ),
    ],
]

WAYS: Line = [
    graph(
        "Reads by lane and by gRPC",
        "A lane is the SDK's short cut. If its reads come by gRPC, db.transport says why.",
        "reqps",
        {
            "lane": LANE_READS,
            "gRPC": f"clamp_min({rate(READS)} - {LANE_READS}, 0)",
            "too large for a lane": rate('hotrows_lane_reads_total{result="too_large"}'),
        },
        empty=SILENT,
    ),
    graph(
        "Lanes",
        "Those that clients have open: one for each caller that reads at the same time.",
        "short",
        {"open": total("hotrows_lanes")},
        empty=SILENT,
    ),
    graph(
        "Workers",
        "The processes that take gRPC calls. One that dies is replaced, and the log says why.",
        "short",
        {
            "up": total("hotrows_workers"),
            "died in the last hour": total("increase(hotrows_worker_deaths_total[1h])"),
        },
        empty=SILENT,
    ),
]

TIME: Line = [
    breakdown("read"),
    breakdown("write"),
    graph(
        "p99 by stage",
        "Each stage's own tail. They do not add up to a request's.",
        "s",
        {f"{{{{kind}}}} {name}": quantile(0.99, of, "kind") for name, of in STAGES.items()},
        empty=IDLE,
    ),
]

BATCHES: Line = [
    graph(
        "Requests a batch",
        "Whatever is queued runs together, so batches grow with the load.",
        "short",
        {
            "{{kind}} mean": defined(mean("hotrows_batch_requests", by="kind")),
            "{{kind}} p99": quantile(0.99, "hotrows_batch_requests", "kind"),
        },
        empty=IDLE,
    ),
    graph(
        "Batches",
        "Launched on the device.",
        "ops",
        {"{{kind}}": rate("hotrows_batch_requests_count", "kind")},
        empty=SILENT,
    ),
]

MISSES: Line = [
    graph(
        "Absent keys",
        "The share of the ids read that their table lacked.",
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
        "The share of a host table's reads that did not cross the bus. cache_bytes raises it.",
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
            f"By table and part: {parts}.",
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
            "What the server may have, within --memory, and how much of that is free.",
            "bytes",
            {
                "{{instance}} free": "hotrows_device_memory_free_bytes",
                "{{instance}} total": "hotrows_device_memory_total_bytes",
            },
            empty=SILENT,
        ),
        graph(
            "The server's process",
            "Resident in the host's memory.",
            "bytes",
            {"{{instance}}": f"process_resident_memory_bytes{JOB}"},
            empty=SILENT,
        ),
        graph(
            "Rows held",
            "By table.",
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
            "The share of the time that a kernel ran, whichever process it came from.",
            "percentunit",
            {"{{instance}}": "hotrows_gpu_utilization_ratio"},
            empty=NO_GPU,
        ),
        graph(
            "GPU temperature",
            "A hot card slows itself down. nvidia-smi -q says at what temperature.",
            "celsius",
            {"{{instance}}": "hotrows_gpu_temperature_celsius"},
            empty=NO_GPU,
        ),
    ],
    [
        graph(
            "GPU power",
            "The whole card's.",
            "watt",
            {"{{instance}}": "hotrows_gpu_power_watts"},
            empty=NO_GPU,
        ),
        graph(
            "GPU memory in use",
            "The whole card's, other processes included.",
            "bytes",
            {"{{instance}}": "hotrows_gpu_memory_used_bytes"},
            empty=NO_GPU,
        ),
        graph(
            "GPU telemetry",
            "1 while NVML answers. At 0 the container may have lost its GPU: see the server's log.",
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
            "Those that compute has run, by their ONNX names.",
            "ops",
            {"{{op}}": rate("hotrows_compute_seconds_count", "op") + " > 0"},
            empty=NO_DENSE,
        ),
        graph(
            "p99 of dense ops",
            "From an op's start until its result is on the host. Its wait is not in it.",
            "s",
            {"{{op}}": quantile(0.99, "hotrows_compute_seconds", "op")},
            empty=NO_DENSE,
        ),
    ],
    [
        graph(
            "Dense ops waiting",
            "They and models' runs go one at a time, and the one that is running counts.",
            "short",
            {"waiting": total("hotrows_compute_requests")},
            empty=SILENT,
        ),
        graph(
            "Dense kernels",
            "What ran on the GPU. Tiled is the matmul that stands in for cuBLASLt, and direct the "
            "convolution of single channels.",
            "ops",
            {"{{kernel}}": rate("hotrows_gpu_dense_calls_total", "kernel")},
            empty="No GPU",
        ),
    ],
]

SECTIONS: dict[str, list[Line]] = {
    "Is it up?": UP,
    "How slow?": [[latency("p50", 0.5), latency("p99", 0.99), latency("p99.9", 0.999)]],
    "How busy?": BUSY,
    "Shards": SHARDS,
    "Lanes and workers": [WAYS],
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
