"""`trl-ext doctor`."""

import sys

from trl_ext.automation.doctor import examine
from trl_ext.cli.flags import options_of, parse
from trl_ext.cli.output import Printing, columns, show

SUMMARY = "Check this installation, and change nothing. Exits with 1 on a fault; what is only absent is none."


def main(argv: list[str]) -> None:
    options = Printing(**parse({"options": options_of(Printing)}, argv, "trl-ext doctor", SUMMARY))
    findings = list(examine())
    rows = [
        [finding.subject, finding.status, f"{finding.detail}. Run: {finding.fix}" if finding.fix else finding.detail]
        for finding in findings
    ]
    show([finding._asdict() for finding in findings], options.json, columns(rows))
    if any(finding.status == "fault" for finding in findings):
        sys.exit(1)
