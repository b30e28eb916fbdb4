"""From a checkpoint's tensors to a matrix: fused tensors and adapters."""
