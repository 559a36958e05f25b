"""The one table that the check prints. Rows appear as they are measured, so that a run cut short still tells."""


class Table:
    def __init__(self) -> None:
        self.failures = 0
        print(
            "| Model | Check | Ours | Against | Ratio | Share of bandwidth | Verdict |\n|---|---|---|---|---|---|---|"
        )

    def row(
        self,
        model: str,
        check: str,
        ours: str = "",
        against: str = "",
        ratio: str = "",
        share: str = "",
        verdict: str = "",
    ) -> None:
        print(f"| {model} | {check} | {ours} | {against} | {ratio} | {share} | {verdict} |", flush=True)

    def require(self, holds: bool, model: str, check: str, ours: str, against: str = "") -> None:
        self.failures += not holds
        self.row(model, check, ours, against, verdict="ok" if holds else "FAILED")


def aim(value: float, target: float) -> str:
    """A missed aim is reported, and doesn't fail the check."""
    return f"{'meets' if value >= target else 'misses'} the aim of {target:g}"
