"""The operating system: disks, mappings and threads. Linux-only calls have fallbacks."""
