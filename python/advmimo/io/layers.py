"""Until the tasks import this from its new place."""

from advmimo.models.widths import output_width

__all__ = ["output_width"]
