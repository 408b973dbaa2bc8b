"""The commands, and how they print. No rules live here.

Data goes to stdout and messages to stderr. Modules that load a large library are imported with
`lazy`, or they would add most of a second to every `cellsched status`.
"""
