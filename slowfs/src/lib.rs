//! A directory served with the costs and faults of a NAS.
