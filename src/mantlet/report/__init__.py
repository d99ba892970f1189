"""The results of `harden` and `assess` as verdicts, and as one self-contained page."""

from mantlet.report.page import FILES, render, write
from mantlet.report.record import Before, Change, Report, Run, Verdict
from mantlet.report.verdicts import judged

__all__ = ["FILES", "Before", "Change", "Report", "Run", "Verdict", "judged", "render", "write"]
