//! What crosses a process boundary: the control API and the trace format.
