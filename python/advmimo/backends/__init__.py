"""Where attacks run: in torch, or on the compiled kernels for a CPU or a GPU.

An attack's `backend="auto"` chooses by itself. These names tell what this machine has.
"""

from advmimo.backends.extensions import (
    BackendStatus,
    available,
    instruction_sets,
    use_instruction_set,
)

__all__ = ["BackendStatus", "available", "instruction_sets", "use_instruction_set"]
