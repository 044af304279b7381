"""The benchmark's results as Markdown tables and a chart."""

from statistics import median

from tests.bench.placements import ALONE, NOTHING, OURS, VARIANTS

COLOURS = ["#999999", "#0072b2", "#56b4e9", "#009e73", "#e69f00", "#d55e00"]


def _table(headings, rows):
    return "\n".join(
        f"| {' | '.join(map(str, row))} |" for row in [headings, ["---"] * len(headings), *rows]
    )


def _ratios(rates, variant, base=ALONE):
    """Round by round, since the machine drifts."""
    return [ours / theirs for ours, theirs in zip(rates[variant], rates[base], strict=True)]


def _ratio(rates, variant):
    return median(_ratios(rates, variant))


def _spread(values, form):
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def tables(results):
    found = []
    if placements := results.get("placements"):
        rows = [
            [
                load,
                variant,
                _spread(each, ".0f"),
                _spread(_ratios(rates, variant), ".2f"),
                _spread(_ratios(rates, variant, NOTHING), ".2f") if NOTHING in rates else "",
            ]
            for load, rates in placements.items()
            for variant, each in rates.items()
        ]
        ratios = ["To the scheduler alone", "To do-nothing"]
        found.append(_table(["Load", "Scheduler", "A second", *ratios], rows))
    if quality := results.get("quality"):
        rows = [
            [kind, *(f"{marks[kind]:.0f}" for marks in quality.values())] for kind in quality[OURS]
        ]
        found.append(_table(["Wishes met, %", *quality], rows))
    figures = results.get("burst", {}) | results.get("churn", {})
    if scale := results.get("scale"):
        rows = [
            [name, f"{each['p50']:.2f}", f"{each['p99']:.2f}"]
            for name, each in scale["latency"].items()
        ]
        found.append(_table(["On 5,000 names, over HTTP", "p50, ms", "p99, ms"], rows))
        figures |= {name: value for name, value in scale.items() if name != "latency"}
    if published := results.get("published"):
        rows = []
        for variant, runs in published.items():
            seconds, failed = zip(*runs, strict=True)
            rows.append([variant, _spread(failed, ".0f"), _spread(seconds, ".1f")])
        found.append(_table(["A figure 5 s late", "Failed provisions", "Seconds to fill"], rows))
    if answers := results.get("answers"):
        rows = [[name, f"{seconds:.1f}"] for name, seconds in answers.items()]
        found.append(_table(["On 1,000 nodes", "Seconds"], rows))
    if wake := results.get("wake"):
        rows = [[name, f"{median(times):.0f}", f"{max(times):.0f}"] for name, times in wake.items()]
        found.append(_table(["Waking", "Median, ms", "Worst, ms"], rows))
    if crowds := results.get("crowds"):
        rows = [
            [name, *(f"{each:.2f}" for each in (first, median(later), max(later)))]
            for name, (first, *later) in crowds.items()
        ]
        headings = ["A plain pod's wait while", "The first, s", "Later: median, s", "Worst, s"]
        found.append(_table(headings, rows))
    if bursts := results.get("tight bursts"):
        rows = []
        for name, times in bursts.items():
            nothing, ours = median(times[NOTHING]), times[OURS]
            seconds = nothing, median(ours), max(ours), 8 * nothing + 1.5
            rows.append([name, *(f"{each:.2f}" for each in seconds)])
        headings = ["Tight burst", "Do-nothing, s", "Ours, s", "Ours, worst", "8 times, plus 1.5 s"]
        found.append(_table(headings, rows))
    found.append(
        _table(["Figure", "Value"], [[name, f"{value:.0f}"] for name, value in figures.items()])
    )
    return "\n\n".join(found)


def chart(placements):
    """Each variant's rate as a multiple of kube-scheduler's alone."""
    top = max(_ratio(rates, variant) for rates in placements.values() for variant in rates)
    title = "Placements a second, relative to kube-scheduler alone"
    parts, y = [f'<text x="10" y="20" font-weight="bold">{title}</text>'], 30
    for load, rates in placements.items():
        y += 24
        parts.append(f'<text x="10" y="{y}" font-weight="bold">{load}</text>')
        for variant in rates:
            y += 18
            ratio, colour = _ratio(rates, variant), COLOURS[VARIANTS.index(variant)]
            width = 400 * ratio / top
            parts.append(
                f'<text x="20" y="{y}">{variant}</text>'
                f'<rect x="260" y="{y - 12}" width="{width:.0f}" height="14" fill="{colour}"/>'
                f'<text x="{266 + width:.0f}" y="{y}">{ratio:.2f}</text>'
            )
    size = f'width="720" height="{y + 14}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
