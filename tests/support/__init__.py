"""Shared test utilities: test cases, input generators, and assertions with diagnostics."""
