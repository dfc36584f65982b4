"""Steps, clocks, patches and stacks. Nothing here knows a framework."""
