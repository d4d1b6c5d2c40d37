"""The checks that take too long for CI. Each is one command, and exits 1 if it finds anything."""
