"""All that knows a compiler or a device: XLA, CUDA and jaxprs."""
