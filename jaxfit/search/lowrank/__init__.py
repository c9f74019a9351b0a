"""The low-rank engine. Start at engine.py."""
