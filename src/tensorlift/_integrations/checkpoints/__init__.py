"""`enable(checkpoints=True)`: safe, fast checkpoints for other libraries' trainers."""
