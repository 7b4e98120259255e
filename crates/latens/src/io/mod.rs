//! Tensor files: npy, npz and safetensors.
