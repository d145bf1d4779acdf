"""Works around the faults of the pinned DaCe. Each item has a test that fails once DaCe no longer needs it."""
