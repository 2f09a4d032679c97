"""A user's own prompts, as a task for a language model."""
