"""Answers for whoever tunes a cache: how large it should be, and where a load's time goes."""
