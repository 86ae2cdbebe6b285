"""Files in and out: export, import, split and hash."""
