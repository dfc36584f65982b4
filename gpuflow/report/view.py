"""A report as a Python object that shows itself, and its machine-readable forms."""

from __future__ import annotations

import json
from typing import Any

import msgspec

from gpuflow.report import document
from gpuflow.report.finding import first_finding
from gpuflow.report.full import brief_blocks, report_blocks
from gpuflow.report.summary import summary_lines
from gpuflow.results import Report


class ReportView:
    """Has the JSON's keys as attributes and as items: `report.verdict`, `report["findings"]`."""

    def __init__(self, report: Report) -> None:
        self._report = report

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._report, name)

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]

    def to_json(self) -> str:
        """What `gpuflow report --json` prints."""
        return json_text(self._report)

    def to_dict(self) -> dict[str, Any]:
        """The same, as dictionaries and lists."""
        return dict(json.loads(msgspec.json.encode(self._report)))

    def to_markdown(self) -> str:
        """The full report, for a bug report."""
        return document.as_markdown(report_blocks(self._report))

    def to_flat_dict(self, prefix: str = "gpuflow/") -> dict[str, float]:
        """Numbers only, as W&B, MLflow and TensorBoard take them. What was not measured is left out."""
        report, memory, cost = self._report, self._report.memory, self._report.cost
        first = first_finding(report)
        values: dict[str, float | None] = {
            "steps": report.steps,
            "step_ms": report.step_ms,
            "samples_per_second": report.samples_per_second,
            "tokens_per_second": report.tokens_per_second,
            "padding_share": report.efficiency.padding_share,
            "tflops": report.efficiency.tflops,
            "mfu": report.efficiency.mfu,
            "straggler_rank": report.straggler_rank,
            "findings": len(report.findings) + len(report.efficiency.findings) + len(memory.findings),
            "predicted_speedup": first.predicted_speedup if first else None,
            "overhead": report.overhead,
            "memory/allocated": memory.allocated,
            "memory/peak_allocated": memory.peak_allocated,
            "memory/peak_reserved": memory.peak_reserved,
            "memory/findings": len(memory.findings),
            **{f"cost/{name}": value for name, value in (msgspec.structs.asdict(cost) if cost else {}).items()},
            **{f"breakdown/{name}": share for name, share in report.breakdown.shares().items()},
            **{f"utilisation/rank_{device.ranks[0]}": device.utilisation for device in report.devices if device.ranks},
        }
        return {prefix + name: float(value) for name, value in values.items() if value is not None}

    def brief(self) -> BriefView:
        """The verdict and the first finding alone."""
        return BriefView(self._report)

    def __repr__(self) -> str:
        return document.as_text(report_blocks(self._report))

    def _repr_html_(self) -> str:
        return f"<div>{document.as_html(report_blocks(self._report))}</div>"


class BriefView:
    """The verdict and the first finding. In a notebook, the full report folds out beneath them."""

    def __init__(self, report: Report) -> None:
        self._report = report

    def __repr__(self) -> str:
        return "\n".join(line for line, _ in summary_lines(self._report))

    def _repr_html_(self) -> str:
        brief, full = (document.as_html(blocks(self._report)) for blocks in (brief_blocks, report_blocks))
        return f"<div>{brief}<details><summary>Full report</summary>{full}</details></div>"


def json_text(value: Any) -> str:
    return json.dumps(json.loads(msgspec.json.encode(value)), indent=2)


def json_schema() -> str:
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(Report)}
    return json.dumps(schema, indent=1)
