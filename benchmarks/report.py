"""Results as a table, as JSON, and as a chart."""

import os
import platform
import re
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from xml.sax.saxutils import escape

PACKAGES = ("preheat", "torch", "safetensors", "huggingface_hub", "hf-xet", "runai-model-streamer")


def machine():
    def setting(path):
        return Path(path).read_text() if Path(path).exists() else ""

    cpu = re.search(r"model name\s*: (.*)", setting("/proc/cpuinfo"))
    return {
        "cpu": cpu[1] if cpu else platform.machine(),
        "cores": os.cpu_count(),
        "memory_gb": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9),
        "system": platform.system(),
        # Loopback is two to three times slower under BBR than under cubic.
        "tcp": setting("/proc/sys/net/ipv4/tcp_congestion_control").strip(),
        "python": platform.python_version(),
        **{name: found.version for name in PACKAGES for found in metadata.distributions(name=name)},
    }


def as_json(case, result, *, judged):
    row = {"case": case, **asdict(result), "met": result.met if judged else None}
    for entry, timing in zip(row["timings"], result.timings, strict=True):
        entry["seconds"] = timing.seconds
    return row


def target(result):
    if result.at_least is not None:
        return f">= {result.at_least:g}" + (f" (aim {result.aim:g})" if result.aim else "")
    return "" if result.at_most is None else f"<= {result.at_most:g}"


def table(results, *, judged):
    """Markdown, with its columns lined up."""
    rows = [["case", "Preheat, s", "against", "s", "result", "target", "met"]]
    for result in results:
        seconds = [f"{timing.seconds:.3f}" for timing in result.timings] + ["", ""]
        against = result.timings[1].name if len(result.timings) > 1 else ""
        value = f"{result.value:.{0 if result.unit in ('MB', 'requests') else 2}f} {result.unit}"
        met = {True: "yes", False: "NO", None: ""}[result.met if judged else None]
        rows.append([result.title, seconds[0], against, seconds[1], value, target(result), met])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def chart(results):
    """An SVG with a bar for each headline ratio, from zero, and a line where the peer stands."""
    results = [result for result in results if result.headline]
    left, span, top, pitch = 270, 420, 48, 44
    bottom = top + pitch * len(results)
    unit = span / max([1, *(result.value for result in results)])

    def text(x, y, words, style=""):
        return f'<text x="{x:.0f}" y="{y}" {style}>{escape(words)}</text>'

    label, faint = 'text-anchor="end"', 'font-size="12" fill="#59636e"'
    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" role="img" font-family="sans-serif" '
        f'font-size="14" fill="#1f2328" width="760" viewBox="0 0 760 {bottom + 30}">',
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
        text(16, 28, "Preheat's speed, as a multiple of its peer's", 'font-weight="bold"'),
    ]
    for row, result in enumerate(results):
        y, length = top + pitch * row, result.value * unit
        peer = result.timings[1].name.partition(" (")[0]
        parts += [
            text(left - 12, y + 14, result.title, label),
            text(left - 12, y + 30, f"against {peer}", f"{label} {faint}"),
            f'<rect x="{left}" y="{y + 4}" width="{length:.1f}" height="26" fill="#e8590c"/>',
            text(
                left + max(length, unit) + 8, y + 22, f"{result.value:.1f}\N{MULTIPLICATION SIGN}"
            ),
        ]
    parts += [
        f'<path d="M{left + unit:.1f} {top - 4}V{bottom}" stroke="#1f2328" stroke-dasharray="3"/>',
        text(left + unit, bottom + 16, "the peer", f'text-anchor="middle" {faint}'),
    ]
    return "\n".join([*parts, "</svg>\n"])
