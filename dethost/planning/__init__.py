"""The arithmetic of who reads what, and when. Needs NumPy alone."""
