"""What a task is: its prompt, its slots, its answers and its draws."""
