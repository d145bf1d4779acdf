"""Arrays that stay on their ranks between calls."""
