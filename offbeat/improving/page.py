"""`offbeat report` for rounds: one page with no script."""

import html
from collections.abc import Iterable
from pathlib import Path

from offbeat.configs.errors import ConfigError
from offbeat.configs.hiding import hidden
from offbeat.improving.folder import RoundsFolder
from offbeat.improving.records import Round
from offbeat.improving.summary import Summary, guidance_of, summarise
from offbeat.reporting.report import PAGE, Report
from offbeat.runtime.files import write_whole

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_HEADS = ("Round", "Evaluations", "Explored score", "Guidance", "Dev score", "p", "Cost", "Verdict")


def report_rounds(paths: list[Path], out: Path | None) -> Report:
    for path in (path for path in paths if not RoundsFolder(path).marker.exists()):
        raise ConfigError(f"{path} holds no rounds. Report it apart from those that do.")
    runs = [*map(summarise, paths)]
    out = out or (Path(runs[0].run_dir) if len(runs) == 1 else Path.cwd())
    out = out / "report.html" if out.is_dir() else out.absolute()
    page = (
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>offbeat rounds</title>'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f'<link rel="icon" href="data:,"><style>{(PAGE / "page.css").read_text("utf-8")}</style>'
        f"<body><h1>Rounds</h1>{''.join(map(_section, runs))}</body></html>"
    )
    write_whole(out, page.encode())
    return Report(str(out), [run.run_dir for run in runs])


def _section(run: Summary) -> str:
    summary = "".join(_row(row) for row in run.rows())
    rounds = _row(_HEADS, "th") + "".join(_row(_cells(result)) for result in run.rounds)
    tables = (
        f'<div class="card scrolls"><table>{rows}</table></div>' for rows in (rounds, summary)
    )
    return f"<h2>{html.escape(hidden(Path(run.run_dir).name))}</h2>{'<br>'.join(tables)}"


def _cells(result: Round) -> list[str]:
    before, after = result.dev.before, result.dev.after
    return [
        str(result.number),
        f"{result.evaluations:,}",
        f"{result.explored.score:.3f}",
        guidance_of(result),
        f"{before.score:.3f} → {after.score:.3f}",
        f"{result.dev.p_value:.2g}",
        f"{before.cost:.3g} → {after.cost:.3g}",
        f"Rejected: {result.objection}" if result.objection else "Promoted",
    ]


def _row(cells: Iterable[str], tag: str = "td") -> str:
    return f"<tr>{''.join(f'<{tag}>{html.escape(hidden(cell))}</{tag}>' for cell in cells)}</tr>"
