"""Draws an inspection as one HTML page, which needs no script and no other file."""

from collections.abc import Iterable, Iterator, Sequence
from html import escape

from shoal._tools.inspecting import Inspection, NodeRow

_BOX, _GUTTER, _HEIGHT, _PITCH, _TOP = 330, 70, 56, 72, 34
#: All ranks run the same steps, so more columns would show nothing new.
_MOST_COLUMNS = 4

_STYLE = """
:root { color-scheme: light dark; --line: #8889; --fast: #2a7de133; --plain: #8882; --transfer: #e8820c; }
body { font: 14px/1.5 system-ui, sans-serif; margin: 2em; }
table { border-collapse: collapse; margin-bottom: 1em; }
th, td { text-align: left; padding: 2px 1.5em 2px 0; border-bottom: 1px solid var(--plain); }
svg text { fill: currentColor; font-size: 12px; }
svg .name, svg .rank { font-weight: 600; }
svg rect { fill: var(--plain); stroke: var(--line); }
svg .fast rect { fill: var(--fast); }
svg path { fill: none; stroke: var(--line); stroke-width: 1.5; }
svg .transfer rect { fill: Canvas; stroke: var(--transfer); stroke-width: 2; }
svg .transfer path { stroke: var(--transfer); stroke-width: 3; }
"""


def render(title: str, found: Inspection) -> str:
    ports = [
        (role, *item) for role, all in (("input", found.inputs), ("output", found.outputs)) for item in all.items()
    ]
    passes = [(run.name, run.changes or "", run.operators, f"{run.seconds:.2f}") for run in found.passes]
    shown = found.devices[:_MOST_COLUMNS]
    more = f" The first {len(shown)} of {len(found.devices)} ranks are shown." * (shown != found.devices)
    values = ", ".join(f"{name} = {value}" for name, value in found.assumed.items())
    assumed = f" Bytes are for {values}." if values and found.devices[1:] else ""
    size = f'width="{len(shown) * (_BOX + _GUTTER) + 2}" height="{_TOP + len(found.steps) * _PITCH}"'
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><title>{escape(title)}</title><style>{_STYLE}</style>
<h1>{escape(title)}</h1>
{_table(["", "Name", "Type"], ports)}
<details><summary>Passes</summary>{_table(["Pass", "Changes", "Operators left", "Seconds"], passes)}</details>
{f"<h2>Plan</h2><pre>{escape(found.plan)}</pre>" if found.plan else ""}
<h2>Graph</h2>
<p>Steps run from the top. Blue ones call a tuned library, grey ones are generated, and orange ones move data
between ranks. Point at a step to see why it got its expansion.{more}{escape(assumed)}</p>
<svg {size} role="img" aria-label="The steps of each rank">{"".join(_graph(found.steps, shown))}</svg>
</html>
"""


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def row(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{row('th', headings)}{''.join(row('td', cells) for cells in rows)}</table>"


def _graph(steps: Sequence[NodeRow], devices: Sequence[str]) -> Iterator[str]:
    for rank, device in enumerate(devices):
        left = _GUTTER + rank * (_BOX + _GUTTER)
        yield f'<text class="rank" x="{left}" y="18">Rank {rank}: {escape(device)}</text>'
        for n, step in enumerate(steps):
            top = _TOP + n * _PITCH
            yield from (_edge(left, source, n) for source in step.reads)
            style = "transfer" if step.is_transfer else "" if step.expansion == "pure" else "fast"
            link = f'<path d="M{left} {top + _HEIGHT / 2} h-{_GUTTER}"/>' * (step.is_transfer and rank > 0)
            kind = escape(_shortened(f"{step.kind}, {step.expansion}", 48))
            yield (
                f'<g class="{style}"><title>{escape(f"{step.name}: {step.result}. {step.reason}")}</title>{link}'
                f'<rect x="{left}" y="{top}" width="{_BOX}" height="{_HEIGHT}" rx="6"/>'
                f'<text class="name" x="{left + 8}" y="{top + 16}">{escape(_shortened(step.name, 40))}</text>'
                f'<text x="{left + 8}" y="{top + 32}">{kind}</text>'
                f'<text x="{left + 8}" y="{top + 48}">{escape(_shortened(_amount(step), 48))}</text></g>'
            )


def _amount(step: NodeRow) -> str:
    if not step.is_transfer:
        return step.result
    return f"up to {step.bytes:,} bytes for a rank" if step.bytes else ""


def _edge(left: int, source: int, target: int) -> str:
    start, end = (_TOP + n * _PITCH for n in (source, target))
    if target == source + 1:
        return f'<path d="M{left + _BOX / 2} {start + _HEIGHT} V{end}"/>'
    bend, start, end = left - min(_GUTTER, 20 + 6 * (target - source)), start + _HEIGHT - 8, end + 8
    return f'<path d="M{left} {start} C{bend} {start} {bend} {end} {left} {end}"/>'


def _shortened(text: str, length: int) -> str:
    return text if len(text) <= length else "…" + text[1 - length :]
