"""The one account of memory and time, and the curves that trade one for the other."""
