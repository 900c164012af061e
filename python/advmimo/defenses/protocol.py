"""What a defence is. Anything with this method fits; nothing needs to inherit."""

from typing import Protocol, runtime_checkable

from advmimo.training import Plan


@runtime_checkable
class Defense(Protocol):
    """A change to how a network is trained. Any object with `apply` is one."""

    def apply(self, plan: Plan, /) -> Plan:
        """Adds the defence to a training plan.

        Args:
            plan: The plan so far, which may hold other defences.

        Returns:
            A new plan, with other views of a record, another gradient step, or other layers round
            the trained network.
        """
