"""A summary laid out for reading, and as CSV, Markdown and LaTeX. Users' names stay text in each."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from jaxel.runtime.status import LARGEST_PARETO_K, LARGEST_RHAT
from jaxel.studies.storage.columns import UNMIXED

DOMINATED = "†"

_TROUBLES = {
    "failures": "leave out the failures",
    UNMIXED: f"include unmixed posteriors (R-hat above {LARGEST_RHAT} or Pareto k above {LARGEST_PARETO_K})",
}
_MARKDOWN = str.maketrans(
    {sign: f"\\{sign}" for sign in "\\`*_[]|$~"} | {"<": "&lt;", ">": "&gt;", "&": "&amp;"}
)
_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "#$%&_{}"}
    | {sign: f"{{{sign}}}" for sign in "[*"}  # After a line's end, LaTeX would read these as its options.
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", DOMINATED: r"\textsuperscript{\dag}"}
)


def as_csv(frame: pd.DataFrame) -> str:
    def as_text(cell: Any) -> Any:
        """A spreadsheet would run a cell that starts like a formula."""
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip()[:1] in ("=", "+", "-", "@") else cell

    return frame.map(as_text).rename(columns=as_text).to_csv(index=False, lineterminator="\n")


def _with_error(value: float, mcse: float) -> str:
    """As many decimals as show two digits of the error."""
    if math.isnan(value):
        return "undefined"
    if not 0 < mcse < math.inf:
        return f"{value:.0f}" if value % 1 == 0 and abs(value) < 1e9 else f"{value:#.4g}".rstrip(".")
    decimals = 1 - math.floor(math.log10(mcse))
    if not -5 <= decimals <= 8:
        return f"{value:.4g} ({mcse:.2g})"
    return f"{value:.{max(decimals, 0)}f} ({mcse:.{max(decimals, 0)}f})"


def _troubles(summary: pd.DataFrame) -> list[str]:
    """The columns that count replications gone wrong, if any did."""
    return [name for name in _TROUBLES if name in summary and summary[name].any()]


def readable(summary: pd.DataFrame) -> tuple[pd.DataFrame, int]:
    """Text, with a column for each measure, and the number of columns of labels before those."""
    rows: dict[tuple, dict[str, str]] = {}
    keys, troubles = list(summary.columns[: summary.columns.get_loc("measure")]), _troubles(summary)
    for record in summary.to_dict("records"):
        labels = tuple(str(record[key]) for key in keys)
        row = rows.setdefault(labels, dict(zip(keys, labels, strict=True)))
        text = _with_error(record["value"], record["mcse"]) + DOMINATED * record["dominated"]
        row[record["measure"]] = "failed" if record["failures"] == record["replications"] else text
        row |= {name: f"{record[name]:,}" for name in troubles}
    return pd.DataFrame(rows.values())[[*keys, *summary["measure"].unique(), *troubles]].fillna(""), len(keys)


def caption(summary: pd.DataFrame) -> str:
    counts = sorted(summary["replications"].unique())
    runs = "One data set" if counts == [1] else f"{' or '.join(f'{n:,}' for n in counts)} replications a cell"
    verdict = " and ".join(_TROUBLES[name] for name in _troubles(summary))
    sentences = [
        f"{runs}, {f'values {verdict}' if verdict else 'no failures'}.",
        "Monte Carlo standard errors are in brackets.",
    ]
    if summary["dominated"].any():
        sentences.append(
            f"{DOMINATED} A few replications dominate, so trust neither the value nor its error."
        )
    if summary["value"][summary["measure"] == "size_adjusted_power"].isna().any():
        sentences.append("Size-adjusted power is undefined where p = 0 for too many true nulls.")
    return " ".join(sentences)


def _escaped(cells: Iterable[str], escapes: dict) -> list[str]:
    return [" ".join(cell.split()).translate(escapes) for cell in cells]


def _rows(table: pd.DataFrame, escapes: dict) -> list[list[str]]:
    return [_escaped(row, escapes) for row in [table.columns, *table.to_numpy()]]


def as_markdown(summary: pd.DataFrame) -> str:
    table, labels = readable(summary)
    header, *body = _rows(table, _MARKDOWN)
    rule: Sequence[str] = ["---"] * labels + ["---:"] * (len(header) - labels)
    return "\n".join([*(f"| {' | '.join(row)} |" for row in [header, rule, *body]), "", caption(summary), ""])


def as_latex(summary: pd.DataFrame, title: str) -> str:
    table, labels = readable(summary)
    header, *body = (" & ".join(row) + r" \\" for row in _rows(table, _LATEX))
    lines = [
        r"% Needs \usepackage{booktabs}.",
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{'. '.join(_escaped([title.rstrip('.'), caption(summary)], _LATEX))}}}",
        rf"\begin{{tabular}}{{{'l' * labels}{'r' * (len(table.columns) - labels)}}}",
        *[r"\toprule", header, r"\midrule", *body, r"\bottomrule"],
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"
