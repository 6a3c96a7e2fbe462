"""From recorded ATen calls to StableHLO. It starts no device and keeps no executable."""
