"""The report that calibration and rac-bench write: one HTML page that needs no other file."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from rac_runtime.errors import printable
from rac_runtime.report.page import classes, curves, samples, stages
from rac_runtime.report.page.findings import Findings, Latencies, TradeOff
from rac_runtime.report.ranking import Ranking

__all__ = ["Findings", "Latencies", "TradeOff", "render"]


def render(findings: Findings) -> bytes:
    pages = Environment(
        loader=PackageLoader(__name__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters["percent"] = lambda share, digits=2: "-" if share is None else f"{share:.{digits}f}%"
    pages.filters["printable"] = printable
    rankings = [Ranking.of(side, findings.labels) for side in (findings.ours, findings.whole)]
    confusion = classes.confusion(findings)
    page = pages.get_template("page.html").render(
        findings=findings,
        quality=findings.comparison,
        names=list(map(printable, findings.manifest.classes)),
        rankings=rankings,
        trade_off=curves.trade_off(findings),
        risk=curves.risk(findings, rankings),
        latency=curves.latency(findings.latencies),
        percentiles=curves.percentiles(findings.latencies),
        stages=stages.stages(findings),
        classes=classes.class_rows(findings),
        confusion=confusion,
        relevance=classes.relevance(findings, confusion.labels),
        galleries=samples.galleries(findings),
    )
    return page.encode(errors="backslashreplace")
