"""From a recording and a target to a cascade."""
