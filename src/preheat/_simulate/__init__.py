"""How large a cache should be: requests replayed through each eviction policy."""
