"""A report as one HTML page, with no script and no outside file."""

from __future__ import annotations

import html
import math
from collections.abc import Iterator
from importlib.resources import files

from dualnet.check.findings import FORMAT_VERSION, Findings, StepResult, figure
from dualnet.support.text import printable

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 1080, 360, 52, 20, 44, 34
_LOWEST_DECADE = -9
_LABEL_LENGTH = 48


def _text(content: object) -> str:
    """All that comes from a model passes through here."""
    return html.escape(printable(str(content)))


def render(report: Findings) -> str:
    first = report.first
    verdict = f"{'OK' if report.ok else 'Failed'}: {report.headline()}"
    reason = f'<p>{_text(first.reason)} <a href="#step{first.index}">Step {first.index}</a></p>' if first else ""
    remarks = "".join(f"<li>{_text(remark)}</li>" for remark in report.remarks())
    legend = "".join(
        f'<span><i class="dot side{index}"></i>{_text(side)}</span>' for index, side in enumerate(report.sides)
    )
    style = files("dualnet.check").joinpath("page.css").read_text(encoding="utf-8")
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="generator" content="dualnet cross-check report, version {FORMAT_VERSION}">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{_text(verdict)}</title>
<style>{style}</style>
</head>
<body>
<p class="brand">dualnet cross-check</p>
<header class="{"good" if report.ok else "bad"}"><h1>{_text(verdict)}</h1>{reason}<ul>{remarks}</ul></header>
<h2>Error along the network</h2>
<p class="hint">Each dot is one step's own error, on the inputs that it read. The line is how far the two sides have
drifted apart by then. Both are shares of the tensor's largest value. A dot leads to its row.</p>
<div class="scroll">{_Plot(report).svg()}</div>
<p class="legend">{legend}<span><i class="line"></i>drift</span><span><i class="tick"></i>tolerance</span></p>
<h2>Steps</h2>
<div class="scroll"><table>
<thead><tr><th class="figure">#</th><th>side</th><th>nodes</th><th>op</th><th>kernel</th><th>result</th>
<th class="figure">error</th><th class="figure">tolerance</th><th class="figure">drift</th>
<th>judged by</th></tr></thead>
<tbody>
{"".join(_row(report, step) for step in report.steps)}</tbody>
</table></div>
</body>
</html>"""


def _side_class(report: Findings, step: StepResult) -> str:
    return f"side{[side.name for side in report.sides].index(step.side)}"


def _row(report: Findings, step: StepResult) -> str:
    reason = f'<p class="reason">{_text(step.reason)}</p>' if step.reason else ""
    words = "".join(f'<td class="code">{_text(cell)}</td>' for cell in (step.op, step.kernel, step.result))
    figures = "".join(f'<td class="figure">{figure(x)}</td>' for x in (step.error, step.tolerance, step.drift))
    return (
        f'<tr id="step{step.index}" class="{"" if step.ok else "bad"}"><td class="figure">{step.index}</td>'
        f'<td><i class="dot {_side_class(report, step)}"></i>{_text(step.side)}</td>'
        f'<td class="nodes">{_text(", ".join(step.nodes))}{reason}</td>'
        f"{words}{figures}<td>{_text(step.judge)}</td></tr>\n"
    )


class _Plot:
    """Errors on a logarithmic axis, with a lane for 0 below it and one for infinity above."""

    def __init__(self, report: Findings) -> None:
        self._report, steps = report, report.steps
        self._ranks = {position: rank for rank, position in enumerate(sorted({step.position for step in steps}))}
        shares = [x for s in steps for x in (s.error, s.tolerance, s.drift) if x and math.isfinite(x)] or [1e-6]
        self._low = max(math.floor(math.log10(min(shares))), _LOWEST_DECADE)
        self._high = min(max(math.ceil(math.log10(max(shares))), self._low + 2), 2)
        self._low = min(self._low, self._high - 2)
        self._has_infinity = any(math.inf in (step.error, step.drift) for step in steps)

    def _x(self, step: StepResult) -> float:
        return _LEFT + (self._ranks[step.position] + 0.5) / len(self._ranks) * (_WIDTH - _LEFT - _RIGHT)

    def _y(self, share: float) -> float:
        floor, ceiling = self._low - 0.7, self._high + 0.7 * self._has_infinity
        decade = floor if share <= 0 else ceiling if math.isinf(share) else math.log10(share)
        decade = min(max(decade, self._low), self._high) if 0 < share < math.inf else decade
        return _TOP + (ceiling - decade) / (ceiling - floor) * (_HEIGHT - _TOP - _BOTTOM)

    def svg(self) -> str:
        parts = "\n".join([*self._axes(), *self._drift(), *self._steps(), *self._flag()])
        return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Error of each step">\n{parts}\n</svg>'

    def _axes(self) -> Iterator[str]:
        levels = {"0": 0.0} | {f"1e{d}" if d else "1": 10.0**d for d in range(self._low, self._high + 1)}
        for label, share in (levels | ({"inf": math.inf} if self._has_infinity else {})).items():
            y = self._y(share)
            yield f'<path class="grid" d="M{_LEFT} {y:.1f}H{_WIDTH - _RIGHT}"/>'
            yield f'<text x="{_LEFT - 8}" y="{y + 4:.1f}" text-anchor="end">{label}</text>'
        yield f'<text x="{_LEFT}" y="{_HEIGHT - 8}">inputs</text>'
        yield f'<text x="{_WIDTH - _RIGHT}" y="{_HEIGHT - 8}" text-anchor="end">outputs</text>'

    def _drift(self) -> Iterator[str]:
        drifts = {self._x(step): step.drift for step in self._report.steps if step.drift is not None}
        stairs = [(f"{x:.1f}", f"{self._y(drift):.1f}") for x, drift in sorted(drifts.items())]
        if stairs:  # it rises at the step that raises it, not on the way there
            yield f'<path class="drift" d="M{" ".join(stairs[0])}{"".join(f"H{x}V{y}" for x, y in stairs)}"/>'

    def _steps(self) -> Iterator[str]:
        pitch = (_WIDTH - _LEFT - _RIGHT) / max(len(self._ranks), 1)
        radius, reach = min(max(pitch / 4, 2), 4), min(pitch / 2.5, 9)
        for step in self._report.steps:
            if step.tolerance:
                start = f"{self._x(step) - reach:.1f} {self._y(step.tolerance):.1f}"
                yield f'<path class="tolerance {_side_class(self._report, step)}" d="M{start}h{2 * reach:.1f}"/>'
        for step in sorted(self._report.steps, key=lambda step: not step.ok):
            side = _side_class(self._report, step)
            x = self._x(step) + (-0.6 if side == "side0" else 0.6) * radius
            tip = f"{step.index}: {', '.join(step.nodes)} on {step.side}, error {figure(step.error)}"
            yield (
                f'<a href="#step{step.index}"><circle class="{side}{"" if step.ok else " fault"}" cx="{x:.1f}" '
                f'cy="{self._y(step.error):.1f}" r="{radius if step.ok else 6:.1f}"><title>{_text(tip)}</title>'
                "</circle></a>"
            )

    def _flag(self) -> Iterator[str]:
        if (first := self._report.first) is None:
            return
        x, name = self._x(first), ", ".join(first.nodes)
        name = name if len(name) <= _LABEL_LENGTH else name[: _LABEL_LENGTH - 3] + "..."
        anchor, offset = ("end", -8) if x > _WIDTH / 2 else ("start", 8)
        yield f'<path class="flag" d="M{x:.1f} 10V{_HEIGHT - _BOTTOM}"/>'
        place = f'x="{x + offset:.1f}" y="22" text-anchor="{anchor}"'
        yield f'<text class="flag" {place}>first bad step: {_text(name)}</text>'
