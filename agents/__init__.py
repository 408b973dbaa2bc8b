"""The host agent, which makes a machine run what the cell has committed to it.

Two processes share the work. The agent talks to the server and decides (`reconciler`). The
supervisor forks tasks, enforces their limits and records their exits on disk; it outlives the
agent, so the agent can be restarted under running tasks. Neither holds database credentials.
"""
