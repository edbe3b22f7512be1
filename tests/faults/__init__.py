"""Real nodes under real faults, driven by real clients."""
