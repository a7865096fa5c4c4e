"""This module defines the dashboard's panels for models and searches."""

from .grafana import Line, graph
from .promql import DURATION, quantile, rate, total

NO_MODELS = "No models"
SEARCHES = '{op="search"}'

MODELS: list[Line] = [
    [
        graph(
            "Runs by model",
            "Successful model runs per second.",
            "ops",
            {"{{model}}": rate("hotrows_model_seconds_count", "model")},
            empty=NO_MODELS,
        ),
        graph(
            "p99 by model",
            "The time from the start of a run until its outputs are on the host. It includes the "
            "run's reads, but not its time in the queue.",
            "s",
            {"{{model}}": quantile(0.99, "hotrows_model_seconds", "model")},
            empty=NO_MODELS,
        ),
        graph(
            "Replays",
            "The first run with a new set of input shapes compiles the model, which takes "
            "milliseconds. Later runs replay the result, as a CUDA graph or kernel by kernel. If "
            "compiling never stops, use fewer distinct batch sizes.",
            "ops",
            {"{{how}}": rate("hotrows_model_runs_total", "how")},
            empty=NO_MODELS,
        ),
    ],
    [
        graph(
            "Models' memory",
            "The device memory for each model's weights, and for the buffers that all models "
            "share.",
            "bytes",
            {
                "{{model}}": total("hotrows_model_bytes", "model"),
                "(buffers)": total("hotrows_model_cache_bytes"),
            },
            empty=NO_MODELS,
            stacked=True,
        ),
        graph(
            "Compiled shapes",
            "The number of compiled sets of input shapes in the cache. Beyond 512, the least "
            "recently run set is evicted.",
            "short",
            {"{{instance}}": "hotrows_model_cache_shapes"},
            empty=NO_MODELS,
        ),
        graph(
            "Searches",
            "The mean number of searches that are waiting or running. Writes wait while a search "
            "runs.",
            "short",
            {"under way": rate(f"{DURATION}_sum{SEARCHES}")},
            empty="No searches",
        ),
    ],
]
