"""Where attacks run: the torch reference, and the compiled kernels."""

from advmimo.backends.extensions import (
    BackendStatus,
    available,
    instruction_sets,
    use_instruction_set,
)

__all__ = ["BackendStatus", "available", "instruction_sets", "use_instruction_set"]
