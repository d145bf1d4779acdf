"""The generated end of docs/operators.md. To write it: ``python -m tests.sdfg_frontend.operators.operator_table``."""

import re
from pathlib import Path

import onnx

from sdfg_frontend.importing import registry
from sdfg_frontend.reading import schemas
from tests.sdfg_frontend.operators import node_suite

PAGE = Path(__file__).parents[3] / "docs" / "operators.md"
MARK = "<!-- The rest is written by `python -m tests.sdfg_frontend.operators.operator_table`. -->\n"


def operators():
    """The rows of the supported operators, and the names of the others."""
    rows, lacking = [], []
    for domain, name in sorted({(schema.domain, schema.name) for schema in onnx.defs.get_all_schemas_with_history()}):
        opsets = range(1, onnx.defs.onnx_opset_version() + 1)
        defined = [opset for opset in opsets if schemas.schema_of(domain, name, opset)]
        lowered = [opset for opset in defined if registry.find(domain, name, opset)]
        usable = lowered or [opset for opset in defined if schemas.is_function(domain, name, opset)]
        if usable:
            rows.append(f"| {f'{domain}.{name}'.lstrip('.')} | {usable[0]} | {'lowering' if lowered else 'function'} |")
        elif not domain:
            lacking.append(name)
    return rows, lacking


def exceptions():
    reasons = {pattern: f"Refused: {reason}" for pattern, (reason, _) in node_suite.REFUSED.items()}
    reasons[node_suite.RANDOM] = "Random by definition: the suite expects the numbers of NumPy's generator"
    reasons |= {pattern: f"Differs: {reason}" for pattern, reason in node_suite.DISPUTED.items()}
    names = [case.name for case in node_suite.cases()]
    return [(pattern, sum(bool(re.fullmatch(pattern, n)) for n in names), why) for pattern, why in reasons.items()]


def generated():
    (rows, lacking), listed, total = operators(), exceptions(), len(node_suite.cases())
    passing = total - sum(count for _, count, _ in listed)
    lines = [
        "## ONNX's node tests",
        "",
        f"onnx {onnx.__version__} has {total:,} node tests that use only tensors of bool, integers, float16, float32",
        f"and float64. {passing:,} of them ({passing / total:.1%}) pass on the CPU, at the suite's own tolerances",
        "(`pytest tests/sdfg_frontend/operators/test_node_suite.py`). These are the others. Those that differ",
        "meet the same tolerances against float64 NumPy or ONNX Runtime.",
        "",
        "| Cases | Count | Reason |",
        "|---|---|---|",
        *(f"| `{pattern.replace('|', chr(92) + '|')}` | {count} | {why} |" for pattern, count, why in listed),
        "",
        "## Table",
        "",
        f"Not supported: {', '.join(lacking)}, and the domains `ai.onnx.ml` and `ai.onnx.preview.training`.",
        "",
        f"These {len(rows)} are, from the opset shown to the newest. A function is inlined as ONNX defines it.",
        "",
        "| Operator | From opset | Through |",
        "|---|---|---|",
        *rows,
    ]
    return "\n" + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + MARK + generated())
