"""DaCe passes and transformations."""
