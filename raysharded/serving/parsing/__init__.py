"""From a request's bytes to checked settings and tokens.

A client decides how long this takes, so it runs in worker processes: see `serving/parse_pool.py`.
"""
