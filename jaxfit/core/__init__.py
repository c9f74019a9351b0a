"""The numerical building blocks. Nothing here reads, writes or prints."""
