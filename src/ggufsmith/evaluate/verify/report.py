"""What `verify` found."""

from dataclasses import dataclass

from ggufsmith.errors import listed


@dataclass(frozen=True)
class Check:
    name: str  # such as "keys", "token ids", "blk.3" or "logits"
    passed: bool
    detail: str
    error: float | None = None  # with its limit, where the check measures a distance
    limit: float | None = None
    warning: bool = False  # it passed, and its detail is a difference that the user should know of

    @classmethod
    def of(cls, name: str, problems: list[str], otherwise: str) -> "Check":
        return cls(name, not problems, listed(problems, separator="; ") or otherwise)

    @classmethod
    def measured(cls, name: str, what: str, error: float, limit: float) -> "Check":
        """A NaN fails."""
        return cls(name, error <= limit, f"{what} {error:.1e}, limit {limit:.1e}", error, limit)


@dataclass(frozen=True)
class Report:
    checks: tuple[Check, ...]
    proved: bool = False  # it passed, and a close relative of the checkpoint would not have
    conclusion: str = ""  # what the verdict rests on, or what the file most likely is
    reference: str = ""  # the libraries that read and ran the checkpoint

    @property
    def failures(self) -> list[Check]:
        """In the order of the model: the first layer among them is the first that departs."""
        return [check for check in self.checks if not check.passed]

    @property
    def passed(self) -> bool:
        return not self.failures
