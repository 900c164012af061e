"""Reading and writing models."""

from advmimo.io.checkpoints import Checkpoint, load_checkpoint, loading_advice, save_checkpoint
from advmimo.io.models import load_model

__all__ = ["Checkpoint", "load_checkpoint", "load_model", "loading_advice", "save_checkpoint"]
