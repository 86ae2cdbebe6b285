"""`preheat run`: a program becomes a client of this cache, by an endpoint in the hub's place.

The endpoint is a client of the library, with threads and no extra: it has the user's servers, and
fetches with the token that each request brings.
"""
