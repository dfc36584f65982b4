"""How a run varies: its patterns, and the series behind timelines."""
