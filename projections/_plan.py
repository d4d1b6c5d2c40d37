"""A run's plan as plain data, with its revisions applied."""

from typing import Any

from streamgraph.values import Fetch, plain
from streamgraph.vocabulary.records import Record


class PlanFold:
    def __init__(self, fetch: Fetch) -> None:
        self._fetch = fetch
        self.revision = 0
        self.settings: dict[str, Any] = {}  # Everything but the operators.
        self.operators: dict[str, dict[str, Any]] = {}

    def apply(self, record: Record) -> None:
        """Take in a `PlanAdmitted` or `PlanRevised` record."""
        data = record.data or {}
        self.revision = data["revision"]
        if record.type == "PlanAdmitted":
            assert record.value is not None
            self.settings = plain(record.value, self._fetch)
            change = {"add": self.settings.pop("operators")}
        else:
            change = data["change"]
        for name in change.get("remove", ()):
            del self.operators[name]
        for spec in (*change.get("replace", ()), *change.get("add", ())):
            self.operators[spec["name"]] = spec
        if "output" in change:
            self.settings["output"] = change["output"]

    def as_data(self) -> dict[str, Any]:
        """It shares its parts with this fold."""
        return {**self.settings, "operators": list(self.operators.values())}
