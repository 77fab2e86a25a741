"""Formats evaluation results as text tables."""

from typing import Any

from jaxmtp.commands.common import format_table

_OVERALL_LABELS = {
    "accepted_length": "accepted length",
    "tokens_per_round": "tokens per round",
    "tokens_per_s": "tokens/s",
    "plain_tokens_per_s": "plain tokens/s",
    "speedup": "speed-up",
}
_DEPTH_METRICS = ("ar", "car", "kl", "tv")
_COMPONENT_LABELS = {
    "snr": "SNR",
    "norm_share": "share by norm",
    "projection_share": "by projection",
    "cosine": "cosine",
    "cosine_of_means": "of means",
}


def format_drafts(path: str, result: dict[str, Any]) -> str:
    def format_metric(name: str, depth: int | None = None) -> str:
        value = result[name]
        interval = result["intervals"] and result["intervals"][name]
        if depth is not None:
            value = value[depth]
            interval = interval and interval[depth]
        if value is None:
            return "not reached"
        digits = 1 if name.endswith("per_s") else 3
        interval_text = (
            f" ({interval[0]:.{digits}f} to {interval[1]:.{digits}f})" if interval else ""
        )
        return f"{value:.{digits}f}{interval_text}"

    depths = [
        [k + 1, *(format_metric(name, k) for name in _DEPTH_METRICS)]
        for k in range(len(result["ar"]))
    ]
    return "\n".join(
        [
            f"{path}: {result['prompts']:,} prompts, {result['tokens']:,} tokens, "
            f"draft={result['draft']}, with 95% intervals",
            format_table([label, format_metric(name)] for name, label in _OVERALL_LABELS.items()),
            format_table([["depth", *map(str.upper, _DEPTH_METRICS)], *depths]),
        ]
    )


def format_perplexities(results: dict[str, Any]) -> str:
    formats = {"tokens": ",", "loss": ".4f", "perplexity": ".2f", "bits_per_byte": ".4f"}
    rows = ([path, *(format(r[n], f) for n, f in formats.items())] for path, r in results.items())
    return format_table([["file", "tokens", "loss", "perplexity", "bits per byte"], *rows])


def format_tasks(results: dict[str, Any]) -> str:
    rows = (
        [task, name, _format_number(metric["value"], 4), _format_number(metric["stderr"], 2)]
        for task, metrics in results.items()
        for name, metric in metrics.items()
    )
    return format_table([["task", "metric", "value", "standard error"], *rows])


def format_diagnostics(result: dict[str, Any]) -> str:
    overview = [
        ("batches", "{batches:,}, of {batch_size} × {seq_len:,} tokens".format_map(result)),
        ("effective rank", "{effective_rank:.1f} of {width:,}".format_map(result)),
        *((f"mass in the top {int(n):,}", f"{mass:.2%}") for n, mass in result["coverage"].items()),
    ]
    if "overall" not in result:
        return format_table(overview)
    overview.append(("next-token SNR", _format_number(result["next_token_snr"])))
    rows = (
        [
            depth,
            f"g_{name.replace('kl', 'KL')}",
            *(_format_number(metrics[key]) for key in _COMPONENT_LABELS),
            f"{metrics['probe']:+.2e} ± {metrics['probe_stderr']:.0e}",
        ]
        for depth, components in [("all", result["overall"]), *enumerate(result["by_depth"], 1)]
        for name, metrics in components.items()
    )
    header = ["depth", "part", *_COMPONENT_LABELS.values(), "step probe"]
    return f"{format_table(overview)}\n\n{format_table([header, *rows])}"


def _format_number(value: float | None, digits: int = 3) -> str:
    return "-" if value is None else f"{value:.{digits}g}"
