"""Checks of a model's answers: against its own in another batch, and against another model's."""
