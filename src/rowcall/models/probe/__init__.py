"""The check of whether a row's answer depends on the other rows of its batch."""
