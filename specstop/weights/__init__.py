"""From a checkpoint to a matrix: formats, names, fused tensors and adapters."""
