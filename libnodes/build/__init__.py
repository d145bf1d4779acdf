"""The compilers, the support libraries that they build, and the cache that keeps the outcome."""
