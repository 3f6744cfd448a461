"""The release that a deploy brings. Its ledger has one more node."""

from benchmarks.fleet_graphs import ledger_with

NEW_STEP = "four"

ledger = ledger_with(NEW_STEP)
TARGETS = [f"{__name__}:ledger"]
