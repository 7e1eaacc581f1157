//! Sessions whose tensors stay on the device between runs.
