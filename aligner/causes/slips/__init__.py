"""Mistakes that nobody listed: each small slip of an index or a value, made on each array of a segment.

A slip that gives the port's output says what happens, but its family is a guess. So it is at most `likely`.
"""
