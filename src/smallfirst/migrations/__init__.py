"""Each older format, and the step from it to the next. They run in memory, when a file is opened."""
