"""The results of `harden` as verdicts, and as one self-contained page."""

from mantlet.report.page import render
from mantlet.report.record import Hardening, Run, Verdict
from mantlet.report.verdicts import judge

__all__ = ["Hardening", "Run", "Verdict", "judge", "render"]
