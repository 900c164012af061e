"""What a defence is. Anything with this method fits; nothing needs to inherit."""

from typing import Protocol, runtime_checkable

from advmimo.training import Plan


@runtime_checkable
class Defense(Protocol):
    def apply(self, plan: Plan, /) -> Plan:
        """A plan with other views of a record, another gradient step, or another wrapper."""
