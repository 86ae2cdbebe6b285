"""What bounds a load here: small probes, a timed load, and the judgement of both."""
