"""Compiled code that follows subjects forward in time, given b, for sixteen draws at once."""
