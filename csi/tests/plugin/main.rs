//! Drives the real plugin through its socket. `deploy/tests/cluster` does so with a real kubelet.

mod calls;
mod kubelet;
mod volumes;
