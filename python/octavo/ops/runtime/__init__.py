"""The native module, and the devices and memory that its kernels use."""
