"""A gateway's home: its tasks, cascades and figures, which outlive it and which replicas share."""
