//! UCX between hosts.
