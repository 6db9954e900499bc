"""Counts the memory of a child's outputs. It mirrors `execution/readout.py`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from trainer_rank.head.cost import HeadBytes, HeadCost
from trainer_rank.requests import OutputSpec


@dataclass(frozen=True)
class OutputCost:
    """The head's cost, together with that of the scores and the router logits.

    Each of those two is made as a *table* of all the child's rows. Its requests get copies of their
    own rows, and the table is then freed.
    """

    head: HeadCost
    router_row_bytes: int

    @property
    def hidden_row_bytes(self) -> int:
        return self.head.hidden_row_bytes

    @property
    def gradient_bytes(self) -> int:
        return self.head.gradient_bytes

    def output_bytes(self, spec: OutputSpec, only: str | None = None) -> int:
        """The bytes of a request's outputs, or `only` of some, named as in `OutputSpec.kinds`."""
        return self.head.output_bytes(spec, only) + self._copied_bytes(spec, only or spec.kinds)

    def output_gradient_bytes(self, spec: OutputSpec) -> int:
        return self.head.output_gradient_bytes(spec) + self._copied_bytes(spec, spec.kinds)

    def router_table_bytes(self, specs: Sequence[OutputSpec], rows: int) -> int:
        return rows * self.router_row_bytes if any(spec.router_logits for spec in specs) else 0

    def of(
        self, specs: Sequence[OutputSpec], shared: Sequence[int], rows: int, grad: bool
    ) -> HeadBytes:
        """As `HeadCost.of`. The router logits' table is included, although the model makes it."""
        if any(spec.scores for spec in specs):
            cost = self.head.of([OutputSpec(rows, logits=True), *specs], [0, *shared], rows, grad)
            copied = sum(len(spec.returned) for spec in specs if spec.scores)
            cost = self._handed_out(cost, rows, copied, self.head.logits_row_bytes, grad)
        else:
            cost = self.head.of(specs, shared, rows, grad)
        if table := self.router_table_bytes(specs, rows):
            cost = replace(
                cost,
                outputs=cost.outputs + table,
                forward=cost.forward + table,
                output_gradients=cost.output_gradients + table,
            )
            copied = sum(len(spec.returned) for spec in specs if spec.router_logits)
            cost = self._handed_out(cost, rows, copied, self.router_row_bytes, grad)
        return cost

    def _handed_out(
        self, cost: HeadBytes, rows: int, copied_rows: int, row_bytes: int, grad: bool
    ) -> HeadBytes:
        """`cost` has a table among its outputs. The result has the requests' copies instead."""
        table, copies = rows * row_bytes, copied_rows * row_bytes
        indices = copied_rows * self.head.index_bytes
        # The rows are gathered into one tensor, and then copied for each request.
        forward = max(cost.forward, cost.saved + cost.outputs + 2 * copies + indices)
        if not grad:
            return HeadBytes(cost.outputs - table + copies, forward)
        # Backward joins the copies' gradients, and spreads them into the table's.
        return HeadBytes(
            outputs=cost.outputs - table + copies,
            forward=forward,
            output_gradients=cost.output_gradients - table + copies,
            saved=cost.saved + indices,
            backward=max(copies, table, cost.backward + table - copies),
            backward_alone=table + max(copies, cost.backward_alone),
        )

    def _copied_bytes(self, spec: OutputSpec, kinds: str) -> int:
        if not (spec.scores or spec.router_logits):
            return 0
        by_kind = {"scores": self.head.logits_row_bytes, "router_logits": self.router_row_bytes}
        return len(spec.returned) * sum(by_kind.get(kind, 0) for kind in kinds.split("+"))
