"""Running interventions: one interface, the hook reference, and the fast paths."""
