"""Reading models from Keras, ONNX and torch files, and advmimo's own files: checkpoints."""

from advmimo.io.checkpoints import Checkpoint, load_checkpoint, loading_advice, save_checkpoint
from advmimo.io.models import load_model

__all__ = ["Checkpoint", "load_checkpoint", "load_model", "loading_advice", "save_checkpoint"]
