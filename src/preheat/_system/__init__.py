"""The operating system: disks, mappings, locks and threads. Linux-only calls have fallbacks."""
