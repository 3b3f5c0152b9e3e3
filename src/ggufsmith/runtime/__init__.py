"""Runs a model: one engine, and the generation, scoring and sessions that go through it."""
