"""Reading and writing models."""

from advmimo.io.checkpoints import Checkpoint, load_checkpoint, save_checkpoint
from advmimo.io.models import load_model

__all__ = ["Checkpoint", "load_checkpoint", "load_model", "save_checkpoint"]
