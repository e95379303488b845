"""The benchmark behind `tensorlift bench`. docs/performance.md describes its method."""
