"""A whole cell on one host: a private PostgreSQL, `up` and `down`, fake machines, and the demo.

A local cell is the same processes as any other, started by the same commands.
"""
