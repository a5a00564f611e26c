"""Compiled loops over plain arrays. They know no library and no model.

They check no index: the class that owns a loop checks its arrays once, when it is made.
"""
