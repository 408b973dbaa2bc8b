"""The HTTP API, the agents' link to the cell, and the upkeep that nobody asks for.

A server holds nothing that the database does not, apart from its connections, so it can be killed
at any moment. It alone stands between tokens and database credentials.
"""
