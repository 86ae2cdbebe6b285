"""`preheat serve`: the cache and the transfer engine behind HTTP.

The event loop only moves bytes to sockets. Whatever may wait on a disk or an origin runs on a
thread, and all state that is not marked otherwise belongs to the loop.
"""
